#pragma once

#include <memory>

#include "base/crypto/tls.hpp"
#include "transport/net/stream.hpp"

namespace closeranks::internal {

/// Runs TLS over `inner`. A record that fails its check ends the stream, as a reset would. Throws
/// closeranks::Error.
std::unique_ptr<Stream> make_tls_stream(std::unique_ptr<Stream> inner, TlsSession::Role role,
                                        const Digest& key);

}  // namespace closeranks::internal
