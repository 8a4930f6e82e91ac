#pragma once

#include <optional>
#include <string>
#include <string_view>

// AES-256-GCM, for a message that crosses no connection of ours. Both throw closeranks::Error if
// OpenSSL fails. A message can be decrypted only with the same `context`, which is not sent.
namespace closeranks::internal {

/// The same arguments give the same bytes.
std::string encrypt_message(std::string_view key, std::string_view context, std::string_view plain);
/// Nothing if the key or the context differs, or a byte has changed.
std::optional<std::string> decrypt_message(std::string_view key, std::string_view context,
                                           std::string_view encrypted);

}  // namespace closeranks::internal
