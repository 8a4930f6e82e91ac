// Feeds arbitrary bytes to everything that parses what a store's sockets deliver.

#include <cstdint>
#include <string_view>

#include "fuzzing.hpp"
#include "rendezvous/store/store_session.hpp"

namespace closeranks::internal {
namespace {

/// An honest peer takes the handshake so many `steps` along, and then `bytes` arrive in its place.
void fuzz_store_session(bool to_server, int steps, bool encrypt, std::string_view bytes,
                        std::size_t piece) {
  const int whole_handshake = encrypt ? 7 : 4;
  StoreSession client(StoreSession::Role::client, "job", encrypt);
  StoreSession server(StoreSession::Role::server, "job", encrypt);
  EntryLog log;
  for (int step = 0; step < steps && step < whole_handshake; ++step) {
    (step % 2 == 0 ? server : client).hear((step % 2 == 0 ? client : server).take_reply(), log);
  }
  StoreSession& target = to_server ? server : client;
  const bool proven = target.open();
  require(proven || steps < whole_handshake);
  for (std::size_t at = 0; at < bytes.size(); at += piece)
    target.hear(bytes.substr(at, piece), log);
  require(proven || (!target.open() && log.encoded().empty()));
  require(log.encoded().size() <= (encrypt ? 0 : bytes.size()));

  EntryReader reader;
  reader.feed(log.encoded());
  while (const auto entry = reader.next()) require(log.find(entry->key) == entry->value);
  require(!reader.broken());
}

}  // namespace
}  // namespace closeranks::internal

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (size < 2) return 0;
  const std::size_t piece = 1 + data[1] * data[1];
  const std::string_view bytes(reinterpret_cast<const char*>(data) + 2, size - 2);
  closeranks::internal::fuzz_store_session(data[0] % 2 == 0, data[0] / 2 % 8, data[0] / 16 % 4 == 0,
                                           bytes, piece);
  return 0;
}
