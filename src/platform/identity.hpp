#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace closeranks::internal {

/// Where the ranks of a job first find each other.
struct RendezvousAddress {
  enum class Kind : std::uint8_t {
    this_host,  ///< Rank 0 serves a Unix socket.
    tcp,        ///< Rank 0 serves host:port.
    directory,
  };

  Kind kind = Kind::this_host;
  std::string host;
  std::uint16_t port = 0;
  std::string directory;
  std::vector<std::string> other_hosts;  ///< Where else rank 0 may be.
};

/// This process's place in its job, as its launcher describes it.
struct Identity {
  int rank = 0;
  int size = 1;
  /// The same on all ranks, and different for jobs that run side by side. It holds CLOSERANKS_JOB,
  /// so it is a secret.
  std::string job;
  RendezvousAddress place;
};

/// Throws std::invalid_argument if the variables are malformed, incomplete or in conflict.
Identity identity_from_environment();

/// What to add when ranks have not come to the store at `place`: a likely cause, or nothing.
std::string advice_on_absent_ranks(const RendezvousAddress& place);

/// Where a running job can be found by a process that was not launched with it.
struct JobAddress {
  /// It holds CLOSERANKS_JOB, so it is a secret.
  std::string key;
  RendezvousAddress place;
};

/// Both throw std::invalid_argument if the variables name no job. A newcomer needs no rank.
JobAddress job_address_for_member();
JobAddress job_address_for_newcomer();

/// What the variables say of the job's rendezvous, even if they are incomplete or unused.
struct RendezvousHints {
  std::string host;                  ///< Empty if they name none.
  std::vector<std::uint16_t> ports;  ///< Those that our store and torch's may listen on.
};

RendezvousHints rendezvous_hints();

/// The part of CLOSERANKS_PORTS from which a store gets its port if no variable names one.
std::span<const std::uint16_t> ports_for_stores(const std::vector<std::uint16_t>& allowed);

/// Equal for processes that share their loopback interface.
std::uint64_t network_namespace_id();
/// Equal for processes that can reach each other's Unix sockets, which takes the same user too.
std::uint64_t host_id();

}  // namespace closeranks::internal
