#include "lifecycle/encryption.hpp"

#include <set>
#include <stdexcept>

#include "base/crypto/aead.hpp"
#include "base/crypto/tls.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal {
namespace {

// The version stays first, as in a PeerInfo.
std::string encrypted_mark() { return concat(bytes_of(kProtocolVersion), "encrypted"); }

std::string entry_context(int round, int rank) {
  return concat("entry ", round, " of rank ", rank);
}

}  // namespace

// One recorded handshake lets a stranger test guesses of the key, as fast as they can compute.
void check_encryption(const Settings& settings) {
  constexpr std::size_t kShortestKey = 20;
  constexpr std::size_t kFewestCharacters = 6;
  if (!settings.encrypt) return;
  const std::string& key = settings.job;
  if (key.size() < kShortestKey || std::set(key.begin(), key.end()).size() < kFewestCharacters) {
    const char* fault = key.empty()                 ? "is not set"
                        : key.size() < kShortestKey ? "is too short"
                                                    : "repeats a few characters";
    throw std::invalid_argument(
        concat("CLOSERANKS_ENCRYPT takes its key from CLOSERANKS_JOB, which ", fault,
               "; give all ranks one random value of at least ", kShortestKey,
               " characters, such as that of `openssl rand -hex 16`"));
  }
  if (settings.fabric == Fabric::ucx) {
    throw std::invalid_argument(
        "CLOSERANKS_ENCRYPT cannot cover UCX; set CLOSERANKS_TRANSPORT to auto, shm+tcp or tcp");
  }
  const TlsSession trial(TlsSession::Role::client, {});
  if (trial.failed()) throw Error("CLOSERANKS_ENCRYPT cannot start TLS 1.3: " + trial.failure());
}

std::string encrypt_entry(const Settings& settings, int round, int rank, const std::string& text) {
  if (!settings.encrypt) return text;
  return encrypted_mark() + encrypt_message(settings.job, entry_context(round, rank), text);
}

std::vector<std::string> decrypt_entries(const Settings& settings, int round, const Group& group,
                                         std::vector<std::string> entries) {
  const std::string mark = encrypted_mark();
  for (int rank = 0; rank < std::ssize(entries); ++rank) {
    std::string& entry = entries[rank];
    // The first entry of another release is left for PeerInfo::decode() to refuse.
    if (round == 0 && !entry.starts_with(bytes_of(kProtocolVersion))) continue;
    compare_encryption(group, rank, entry.starts_with(mark), settings.encrypt);
    if (!settings.encrypt) continue;
    auto text =
        decrypt_message(settings.job, entry_context(round, rank), entry.substr(mark.size()));
    if (!text) {
      throw Error(concat("init: rank ", rank,
                         " has another CLOSERANKS_JOB than this rank, or its address was changed "
                         "in the store"),
                  {group.members[rank]});
    }
    entry = std::move(*text);
  }
  return entries;
}

void compare_encryption(const Group& group, int rank, bool encrypts, bool here) {
  if (encrypts == here) return;
  throw Error(concat("init: rank ", rank, encrypts ? " has" : " lacks",
                     " CLOSERANKS_ENCRYPT=1, but this rank ", here ? "has it" : "does not"),
              {group.members[rank]});
}

}  // namespace closeranks::internal
