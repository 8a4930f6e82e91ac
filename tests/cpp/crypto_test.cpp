#include <gtest/gtest.h>
#include <openssl/err.h>
#include <openssl/ssl.h>

#include <array>
#include <string>
#include <type_traits>

#include "base/crypto/aead.hpp"
#include "base/crypto/tls.hpp"
#include "rendezvous/store/store_session.hpp"

namespace closeranks::internal {
namespace {

// Our declarations are OpenSSL's own.
#define CLOSERANKS_COMPARE(name, ...) static_assert(std::is_same_v<decltype(name), __VA_ARGS__>);
CLOSERANKS_OPENSSL_FUNCTIONS(CLOSERANKS_COMPARE)
static_assert(openssl::kInitNoAtexit == OPENSSL_INIT_NO_ATEXIT);
static_assert(openssl::kAllowNoDheKex == SSL_OP_ALLOW_NO_DHE_KEX);
static_assert(openssl::kSetMinProtoVersion == SSL_CTRL_SET_MIN_PROTO_VERSION);
static_assert(openssl::kSetMaxProtoVersion == SSL_CTRL_SET_MAX_PROTO_VERSION);
static_assert(openssl::kSetSessCacheMode == SSL_CTRL_SET_SESS_CACHE_MODE);
static_assert(openssl::kTls13Version == TLS1_3_VERSION);
static_assert(openssl::kKeyUpdateNotRequested == SSL_KEY_UPDATE_NOT_REQUESTED);
static_assert(openssl::kErrorWantRead == SSL_ERROR_WANT_READ);
static_assert(openssl::kAeadGetTag == EVP_CTRL_AEAD_GET_TAG);
static_assert(openssl::kAeadSetTag == EVP_CTRL_AEAD_SET_TAG);

const std::string kSecretText = "the weights of layer seventeen";

struct TlsPair {
  explicit TlsPair(const Digest& server_key = {1}) : server(TlsSession::Role::server, server_key) {
    pass(client, server);
    pass(server, client);
    pass(client, server);
  }

  static void pass(TlsSession& sender, TlsSession& receiver) {
    Bytes records;
    sender.take_output(records);
    receiver.feed(records);
  }

  Bytes records_for(const std::string& text) {
    Bytes records;
    client.write(std::as_bytes(std::span(text)));
    client.take_output(records);
    return records;
  }

  std::string read_after(const Bytes& records) {
    std::array<std::byte, 100> room{};
    server.feed(records);
    const std::size_t got = server.read(room);
    EXPECT_EQ(std::count(room.begin() + got, room.end(), std::byte{}), room.size() - got);
    return std::string(as_text({room.data(), got}));
  }

  TlsSession client{TlsSession::Role::client, {1}};
  TlsSession server;
};

TEST(Tls, HidesTheBytesAndDeliversThemAcrossAChangeOfKey) {
  TlsPair pair;
  ASSERT_TRUE(pair.client.established() && pair.server.established());
  const Bytes records = pair.records_for(kSecretText);
  EXPECT_EQ(as_text(records).find("weights"), std::string::npos);
  EXPECT_EQ(pair.read_after(records), kSecretText);
  pair.client.update_key();
  EXPECT_EQ(pair.read_after(pair.records_for("more")), "more");
}

TEST(Tls, RefusesAnotherKey) {
  const TlsPair pair({2});
  EXPECT_TRUE(pair.client.failed() && pair.server.failed());
}

TEST(Tls, GivesNothingOfARecordInWhichAnyByteHasChanged) {
  for (std::size_t at = 0, size = 1; at < size; ++at) {
    TlsPair pair;
    Bytes records = pair.records_for(kSecretText);
    size = records.size();
    records[at] ^= std::byte{1};
    EXPECT_EQ(pair.read_after(records), "") << at;
  }
}

TEST(Tls, RefusesARecordThatIsPlayedAgain) {
  TlsPair pair;
  const Bytes records = pair.records_for(kSecretText);
  EXPECT_EQ(pair.read_after(records), kSecretText);
  EXPECT_EQ(pair.read_after(records), "");
  EXPECT_TRUE(pair.server.failed());
}

TEST(Aead, DecryptsOnlyTheSameBytesWithTheSameKeyAndContext) {
  const std::string encrypted = encrypt_message("key", "rank 1", kSecretText);
  EXPECT_EQ(encrypted.find("weights"), std::string::npos);
  EXPECT_EQ(decrypt_message("key", "rank 1", encrypted), kSecretText);
  EXPECT_EQ(decrypt_message("key", "", encrypt_message("key", "", "")), "");
  EXPECT_FALSE(decrypt_message("other", "rank 1", encrypted));
  EXPECT_FALSE(decrypt_message("key", "rank 2", encrypted));
  for (std::size_t at = 0; at < encrypted.size(); ++at) {
    std::string changed = encrypted;
    changed[at] ^= 1;
    EXPECT_FALSE(decrypt_message("key", "rank 1", changed));
    EXPECT_FALSE(decrypt_message("key", "rank 1", encrypted.substr(0, at)));
  }
}

TEST(StoreOverTls, TakesNoEntryThatCameInTheClear) {
  StoreSession client(StoreSession::Role::client, "job", true);
  StoreSession server(StoreSession::Role::server, "job", true);
  EntryLog log;
  for (int turn = 0; turn < 4; ++turn) {
    const bool with_proof = turn == 1;
    server.hear(client.take_reply() + (with_proof ? encode({"forged", "1"}) : ""), log);
    client.hear(server.take_reply(), log);
  }
  ASSERT_TRUE(client.open() && server.open());
  const std::string bytes = client.wrap(encode({"key", kSecretText}));
  EXPECT_EQ(bytes.find("weights"), std::string::npos);
  server.hear(bytes, log);
  EXPECT_EQ(log.find("key"), kSecretText);
  EXPECT_FALSE(log.find("forged"));
}

}  // namespace
}  // namespace closeranks::internal
