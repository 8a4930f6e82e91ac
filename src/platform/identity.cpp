#include "platform/identity.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <climits>
#include <fstream>
#include <optional>
#include <stdexcept>
#include <string_view>

#include "base/descriptor_limit.hpp"
#include "base/hash.hpp"
#include "base/settings.hpp"
#include "base/socket/ip_address.hpp"
#include "base/system.hpp"
#include "base/text.hpp"
#include "platform/launchers.hpp"
#include "platform/slurm.hpp"

namespace closeranks::internal {
namespace {

using Kind = RendezvousAddress::Kind;

constexpr std::uint16_t kTorchDefaultPort = 29500;
// Below both torch's default and the ports that the kernel hands out.
constexpr std::uint16_t kFirstDerivedPort = 20000;
constexpr std::uint16_t kDerivedPorts = 9000;

std::optional<std::uint16_t> parse_port(std::string_view text) {
  std::uint16_t port = 0;
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), port);
  if (error != std::errc() || stop != text.data() + text.size() || port == 0) return std::nullopt;
  return port;
}

std::string without_brackets(const std::string& host) {
  return host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
}

RendezvousAddress parse_store(const std::string& url) {
  constexpr std::string_view kFile = "file://";
  constexpr std::string_view kTcp = "tcp://";
  if (url.starts_with("file:///")) return {Kind::directory, "", 0, url.substr(kFile.size())};
  if (const auto colon = url.rfind(':'); url.starts_with(kTcp) && colon > kTcp.size()) {
    const std::string written = url.substr(kTcp.size(), colon - kTcp.size());
    const std::string host = without_brackets(written);
    const bool valid = host == written ? host.find_first_of(":/[]") == std::string::npos
                                       : IpAddress::parse(host).has_value();
    const auto port = parse_port(url.substr(colon + 1));
    if (valid && port) return {Kind::tcp, host, *port};
  }
  throw std::invalid_argument(
      concat("CLOSERANKS_STORE is '", url,
             "'; write tcp://host:port, tcp://[IPv6 address]:port or file:///shared/directory"));
}

bool names_loopback(const std::string& host) {
  const auto address = IpAddress::parse(host);
  return address ? address->loopback() : host == "localhost";
}

std::uint16_t choose_port(const Launch& launch) {
  if (const auto text = environment_value("MASTER_PORT")) {
    if (const auto port = parse_port(*text)) return *port;
    throw std::invalid_argument(concat("MASTER_PORT is '", *text, "', which is not a port"));
  }
  if (const std::vector<std::uint16_t> allowed = read_settings().ports; !allowed.empty()) {
    const auto ports = ports_for_stores(allowed);
    return ports[hash_text(launch.id) % ports.size()];
  }
  if (launch.id.empty()) return kTorchDefaultPort;
  return kFirstDerivedPort + hash_text(launch.id) % kDerivedPorts;
}

std::uint16_t next_port(std::uint16_t port) { return port < UINT16_MAX ? port + 1 : port - 1; }

RendezvousAddress choose_place(const Launch& launch) {
  const std::string master = without_brackets(environment_value("MASTER_ADDR").value_or(""));
  const bool master_is_here = master.empty() || names_loopback(master);
  if (launch.hosts == Launch::Hosts::one) return {};
  if (launch.hosts == Launch::Hosts::unknown && master_is_here) return {};
  if (const auto& hosts = launch.first_hosts; master_is_here && !hosts.empty()) {
    return {Kind::tcp, hosts[0], choose_port(launch), "", {hosts.begin() + 1, hosts.end()}};
  }
  if (master.empty()) {
    throw std::invalid_argument(
        "the ranks are on more than one host and cannot find each other: set MASTER_ADDR to rank "
        "0's host, or set CLOSERANKS_STORE, on all of them (Open MPI's mpirun passes a variable to "
        "other hosts only with -x, as in `-x MASTER_ADDR`)");
  }
  return {Kind::tcp, master, choose_port(launch)};
}

JobAddress job_address(Launch launch, const Settings& settings) {
  // A newcomer may come from another launch, so the launch's id counts only if there is no secret.
  if (!settings.job.empty()) launch.id.clear();
  const std::string port = environment_value("MASTER_PORT").value_or("");
  const RendezvousAddress place =
      settings.store.empty() ? choose_place(launch) : parse_store(settings.store);
  if (place.kind == Kind::this_host && settings.job.empty() && port.empty() && launch.id.empty()) {
    throw std::invalid_argument(
        "newcomers cannot find this job: set CLOSERANKS_JOB or MASTER_PORT to the same value on "
        "its members and on them, or start it with `closeranks run`");
  }
  // The store's host is left out, because a newcomer may name any host that has a member.
  const int store_port = settings.store.empty() ? 0 : place.port;
  return {concat(settings.job, "/", port, "/", launch.id, "/", store_port), place};
}

Launch with_run_id(Launch launch) {
  launch.id = environment_value("TORCHELASTIC_RUN_ID").value_or(launch.id);
  return launch;
}

}  // namespace

Identity identity_from_environment() {
  const Launch launch = read_launch();
  const Settings settings = read_settings();
  Identity identity{launch.rank, launch.size};
  if (!settings.store.empty()) identity.place = parse_store(settings.store);
  if (launch.size == 1) return {};
  if (settings.store.empty()) identity.place = choose_place(launch);
  // torchrun's agent keeps MASTER_PORT for its own store. Join requests use UDP, so they stay
  // there.
  if (settings.store.empty() && identity.place.kind == Kind::tcp &&
      environment_value("TORCHELASTIC_USE_AGENT_STORE") == "True") {
    identity.place.port = next_port(identity.place.port);
  }

  const std::string port = environment_value("MASTER_PORT").value_or("");
  identity.job = concat(settings.job, "/", port, "/", launch.id);
  if (identity.place.kind != Kind::this_host) return identity;
  if (settings.job.empty() && port.empty() && launch.id.empty()) {
    throw std::invalid_argument(
        "the ranks cannot find each other: set MASTER_PORT or CLOSERANKS_JOB to the same value on "
        "all of them, or start them with `closeranks run`");
  }
  // Each of torchrun's agents counts for itself, so the count can differ between hosts.
  identity.job += concat("/", environment_value("TORCHELASTIC_RESTART_COUNT").value_or(""));
  return identity;
}

std::string advice_on_absent_ranks(const RendezvousAddress& place) {
  const Launch launch = read_launch();
  if (place.kind == Kind::this_host && launch.hosts == Launch::Hosts::unknown) {
    return "; rank 0 listens only on its own host, because MASTER_ADDR is loopback or unset. If "
           "there are ranks on other hosts, set it to this host's name for rank 0 too";
  }
  if (std::string_view(launch.launcher) != "Slurm") return "";
  return concat("; SLURM_STEP_NUM_TASKS is ", launch.size,
                ". If this process has only inherited Slurm's variables, unset them");
}

JobAddress job_address_for_member() {
  const Settings settings = read_settings();
  if (settings.join) return job_address_for_newcomer();
  Launch launch = with_run_id(original_launch());
  // A job on one host opens itself to the network only if it has a secret.
  if (launch.size == 1) launch.hosts = Launch::Hosts::one;
  if (launch.hosts == Launch::Hosts::one && !settings.job.empty()) {
    launch.hosts = Launch::Hosts::unknown;
  }
  return job_address(launch, settings);
}

JobAddress job_address_for_newcomer() {
  Launch launch;
  try {
    launch = original_launch();
  } catch (const std::invalid_argument&) {
    launch = {};  // A newcomer gets a new rank, so a bad one does not matter.
  }
  // The newcomer's own launch may be on one host while the job is on several.
  if (launch.hosts == Launch::Hosts::one) launch.hosts = Launch::Hosts::unknown;
  if (std::vector<std::string> hosts = hosts_of_slurm_job();
      hosts.size() > 1 && std::string_view(launch.launcher) == "Slurm") {
    launch.hosts = Launch::Hosts::several;
    launch.first_hosts = {hosts[0]};
  }
  return job_address(with_run_id(launch), read_settings());
}

RendezvousHints rendezvous_hints() {
  RendezvousHints hints{without_brackets(environment_value("MASTER_ADDR").value_or(""))};
  if (const auto port = parse_port(environment_value("MASTER_PORT").value_or(""))) {
    hints.ports.push_back(*port);
  }
  try {
    const RendezvousAddress place =
        read_settings().join ? job_address_for_newcomer().place : identity_from_environment().place;
    if (place.kind == Kind::tcp) {
      hints.host = place.host;
      hints.ports.push_back(place.port);
    }
  } catch (const std::invalid_argument&) {
    // The ranks have met in a way that needs no launcher.
  }
  return hints;
}

std::span<const std::uint16_t> ports_for_stores(const std::vector<std::uint16_t>& allowed) {
  return std::span(allowed).last((allowed.size() + 3) / 4);
}

std::uint64_t network_namespace_id() {
  std::string machine;
  std::ifstream file("/proc/sys/kernel/random/boot_id");
  if (!file && note_if_out_of_descriptors(errno)) throw_system_error("read this host's boot id");
  // Some sandboxes have no boot id, and their namespaces' numbers are the same on every machine.
  if (std::array<char, HOST_NAME_MAX + 1> name{}; !(file >> machine)) {
    gethostname(name.data(), name.size() - 1);
    machine = name.data();
  }
  struct stat network_namespace {};
  stat("/proc/thread-self/ns/net", &network_namespace);
  return mix(hash_text(machine), network_namespace.st_ino);
}

std::uint64_t host_id() { return mix(network_namespace_id(), geteuid()); }

}  // namespace closeranks::internal
