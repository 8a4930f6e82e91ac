#pragma once

#include <string>
#include <vector>

#include "base/socket/listening_socket.hpp"
#include "platform/network/interfaces.hpp"

// Where CLOSERANKS_INTERFACE and CLOSERANKS_PORTS let this process listen. An empty list of
// addresses stands for all of the host's.
namespace closeranks::internal {

/// Those that `choice` names on this host.
std::vector<IpAddress> addresses_for_links(const InterfaceChoice& choice);

/// For the job's own port: those for links, and the one that leads to the `rendezvous`.
std::vector<IpAddress> addresses_for_job_port(const std::vector<IpAddress>& rendezvous);

/// The same for the store that rank 0 serves under the name `host`.
std::vector<IpAddress> addresses_for_store(const std::string& host);

/// On a port that the job's stores do not need. Throws closeranks::Error if none is free.
ListeningSocket listen_for_links();

}  // namespace closeranks::internal
