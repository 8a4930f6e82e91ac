#include "platform/accelerators/tpu_slice.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>
#include <numeric>
#include <set>
#include <stdexcept>

#include "base/text.hpp"

namespace closeranks::internal {
namespace {

/// A box of chips, processes or hosts. It has three sides, or a fourth for the halves of a chip.
using Bounds = std::vector<int>;

constexpr int kFirstTpuPort = 8476;
constexpr int kLongestSide = 1024;
constexpr const char* kVisibleChips = "TPU_VISIBLE_CHIPS";
constexpr const char* kTaskId = "CLOUD_TPU_TASK_ID";
constexpr const char* kProcessPort = "TPU_PROCESS_PORT";
constexpr const char* kProcessAddresses = "TPU_PROCESS_ADDRESSES";
constexpr const char* kProcessBounds = "TPU_PROCESS_BOUNDS";
constexpr const char* kChipsPerProcess = "TPU_CHIPS_PER_PROCESS_BOUNDS";
constexpr const char* kHostNames = "TPU_WORKER_HOSTNAMES";
constexpr const char* kWorkerId = "TPU_WORKER_ID";

std::int64_t volume(const Bounds& bounds) {
  return std::accumulate(bounds.begin(), bounds.end(), std::int64_t{1}, std::multiplies<>());
}

std::optional<Bounds> read_bounds(const Variables& variables, const char* name, char by = ',') {
  const auto text = variables.value(name);
  if (!text) return std::nullopt;
  std::vector<std::string> sides = split_list(*text, by);
  if (sides.size() == 2) sides.emplace_back("1");
  Bounds bounds(sides.size());
  std::ranges::transform(sides, bounds.begin(),
                         [](const std::string& side) { return whole_number(side).value_or(0); });
  const auto bad = [](int side) { return side < 1 || side > kLongestSide; };
  if (bounds.size() < 3 || bounds.size() > 4 || std::ranges::any_of(bounds, bad)) {
    throw std::invalid_argument(
        concat(name, " is '", *text, "'; write it like 2", by, "2", by, "1"));
  }
  return bounds;
}

/// How `count` neighbouring chips lie, or the hosts of a v2 or v3 pod: as square as can be.
std::optional<Bounds> flat_bounds(int count) {
  if (!std::has_single_bit(static_cast<unsigned>(count))) return std::nullopt;
  const int width = 1 << (std::countr_zero(static_cast<unsigned>(count)) / 2);
  return Bounds{width, count / width, 1};
}

/// A host's TPUs, in the units that TPU_VISIBLE_CHIPS counts.
struct TpuHost {
  int devices = 0;
  std::string generation;
  std::optional<Bounds> chips;
  bool narrowed = false;  ///< The bounds in the environment are those of a part of it.
  int devices_per_chip = 1;
};

TpuHost describe_tpu_host(const Accelerators& tpus, int ranks, const Variables& variables) {
  const auto given = read_bounds(variables, "TPU_CHIPS_PER_HOST_BOUNDS");
  TpuHost host{static_cast<int>(tpus.chips.size())};
  if (host.devices > 0) host.generation = tpus.chips.back().model;
  // Generation 7 lists each half of a chip. torch_xla gives a rank a half, and Ray whole chips.
  if (host.generation == "7x" && 2 * ranks > host.devices) host.devices_per_chip = 2;
  if (host.generation == "7x" && host.devices_per_chip == 1) host.devices /= 2;
  if (host.devices == 0) host.devices = given ? std::min<std::int64_t>(volume(*given), 64) : ranks;
  host.narrowed = given && volume(*given) * host.devices_per_chip != host.devices;
  host.chips = given && !host.narrowed ? given : flat_bounds(host.devices / host.devices_per_chip);
  return host;
}

/// The hosts of the slice, and this one's index.
struct Workers {
  std::vector<std::string> names{"localhost"};
  int own = 0;
};

/// Ray overwrites TPU_HOST_BOUNDS in an actor that has a part of a host.
const char* source_of_layout(const TpuHost& host) {
  return host.narrowed ? "TPU_TOPOLOGY" : "TPU_HOST_BOUNDS or TPU_TOPOLOGY";
}

std::vector<std::string> listed_addresses(const Variables& variables) {
  return split_list(variables.value(kProcessAddresses).value_or(""));
}

std::string host_of(const std::string& address) { return address.substr(0, address.rfind(':')); }

/// GKE, LeaderWorkerSet and Ray give each host one address and one port, for a single process.
bool lists_each_host_once(const Variables& variables) {
  std::set<std::string> hosts;
  for (const std::string& address : listed_addresses(variables)) {
    if (!hosts.insert(host_of(address)).second) return false;
  }
  return !hosts.empty();
}

Workers find_workers(const TpuHost& host, const LocalPlace& place,
                     const std::optional<Bounds>& hosts, const Variables& variables) {
  auto names = split_list(variables.value(kHostNames).value_or(""));
  if (names.empty() && lists_each_host_once(variables))
    std::ranges::transform(listed_addresses(variables), std::back_inserter(names), host_of);
  if (names.empty() && (hosts ? volume(*hosts) : place.hosts) > 1) {
    refuse_placement(
        "the TPU slice has several hosts, and closeranks asks no metadata server for them",
        concat("set ", kHostNames, ", ", kWorkerId, " and ", source_of_layout(host)));
  }
  if (names.size() <= 1) return {};
  const std::string id = variables.value(kWorkerId).value_or("");
  const auto own = whole_number(id);
  if (!own || *own >= std::ssize(names)) {
    throw std::invalid_argument(concat(kWorkerId, " is '", id, "', but must be this host's index ",
                                       "among the ", names.size(), " in ", kHostNames,
                                       "; correct it"));
  }
  return {names, *own};
}

Bounds chips_of_slice(const TpuHost& host, std::optional<Bounds> hosts, int workers,
                      const Variables& variables) {
  if (workers == 1) return *host.chips;
  if (!hosts) {
    if (const auto topology = read_bounds(variables, "TPU_TOPOLOGY", 'x')) return *topology;
    if (host.generation == "v3") hosts = flat_bounds(workers);
  }
  if (!hosts) {
    refuse_placement(concat("the layout of the TPU slice's ", workers, " hosts is unknown"),
                     concat("set ", source_of_layout(host)));
  }
  Bounds chips = *host.chips;
  for (int side = 0; side < 3; ++side) chips[side] *= (*hosts)[side];
  return chips;
}

Bounds even_share(const TpuHost& host, int ranks) {
  const int each = host.devices / ranks;
  const auto share = flat_bounds(each);
  if (!share || each * ranks != host.devices || (each > 1 && host.devices_per_chip > 1)) {
    refuse_placement(
        concat(ranks, " ranks cannot share this host's ", host.devices, " TPU chips as one slice"),
        concat("start ", host.devices, ", or set ", kProcessBounds,
               "=1,1,1 to give each a chip that works alone"));
  }
  return *share;
}

/// Under torchrun, mpirun or srun, all ranks of a host inherit what one was meant to have.
void offer_own(const char* name, const std::string& own, Origin origin, Variables& variables) {
  const auto given = variables.value(name);
  if (origin != Origin::scheduler && given && join(split_list(*given), ",") != own) {
    refuse_placement(concat(name, " is '", *given, "', but must differ between the ranks, and be ",
                            own, " on this one"),
                     "unset it");
  }
  variables.offer(name, own);
}

void offer_peers(const TpuHost& host, const Bounds& share, const LocalPlace& place, Origin origin,
                 Variables& variables) {
  const auto hosts = host.narrowed ? std::nullopt : read_bounds(variables, "TPU_HOST_BOUNDS");
  const Workers workers = find_workers(host, place, hosts, variables);
  const int count = std::ssize(workers.names);
  if (origin == Origin::scheduler && place.hosts % count != 0) {
    throw std::invalid_argument(concat("they are on ", place.hosts, " of its ", count, " hosts"));
  }
  auto grid = read_bounds(variables, kProcessBounds);
  if (!grid) {
    if (!host.chips) {
      refuse_placement("the layout of this host's TPU chips is unknown",
                       "set TPU_CHIPS_PER_HOST_BOUNDS");
    }
    grid = chips_of_slice(host, hosts, count, variables);
    grid->resize(3);
    for (int side = 0; side < 3; ++side) (*grid)[side] /= share[side];
    if (host.devices_per_chip > 1) grid->push_back(host.devices_per_chip);
  }
  const std::vector<std::string> listed = listed_addresses(variables);
  const bool expands = lists_each_host_once(variables) && std::ssize(listed) == count;
  std::vector<std::string> addresses;
  for (int worker = 0; worker < count; ++worker) {
    // The listed port and its neighbours may have other uses, such as libtpu's own 8470 and 8471.
    const std::string name = expands ? host_of(listed[worker]) : workers.names[worker];
    for (int rank = 0; rank < place.size; ++rank) {
      addresses.push_back(concat(name, ":", kFirstTpuPort + rank));
    }
  }
  const std::string actual = concat(", but ", count, " host(s) with ", place.size,
                                    " ranks each make ", addresses.size(), " processes");
  if (volume(*grid) != std::ssize(addresses)) {
    refuse_placement(concat("the TPU slice's process bounds are ", join(*grid, ","), actual),
                     concat("correct ", kProcessBounds, ", TPU_HOST_BOUNDS or ", kHostNames));
  }
  if (!expands && !listed.empty()) {
    if (listed.size() != addresses.size())
      refuse_placement(concat(kProcessAddresses, " lists ", listed.size(), actual), "unset it");
    addresses = listed;
  }
  const int task = workers.own * place.size + place.rank;
  const std::string port = addresses[task].substr(addresses[task].rfind(':') + 1);
  variables.offer(kProcessBounds, join(*grid, ","));
  variables.replace(kProcessAddresses, join(addresses, ","));
  // A port that differs from this rank's address was meant for the whole host.
  variables.replace(kProcessPort, port);
  offer_own(kTaskId, std::to_string(task), origin, variables);
  variables.offer("PJRT_LOCAL_PROCESS_RANK", std::to_string(place.rank));
  variables.offer("PJRT_LOCAL_PROCESS_COUNT", std::to_string(place.size));
}

bool slice_is_described(const Variables& variables) {
  return !lists_each_host_once(variables) &&
         std::ranges::all_of(
             std::vector{kVisibleChips, kTaskId, kProcessPort, kProcessAddresses, kProcessBounds},
             [&](const char* name) { return variables.has(name); });
}

/// For a slice that the environment describes in full.
void require_own_task(const LocalPlace& place, Origin origin, Variables& variables) {
  const int given = whole_number(variables.value(kTaskId).value_or("")).value_or(0);
  const std::size_t task = given / place.size * place.size + place.rank;
  offer_own(kTaskId, std::to_string(task), origin, variables);
  if (const auto listed = listed_addresses(variables); task < listed.size())
    offer_own(kProcessPort, listed[task].substr(listed[task].rfind(':') + 1), origin, variables);
}

std::string chips_of(int rank, int count) {
  std::vector<int> chips(count);
  std::iota(chips.begin(), chips.end(), rank * count);
  return join(chips, ",");
}

}  // namespace

void offer_tpu_slice(const Accelerators& tpus, const LocalPlace& place, Origin origin,
                     Variables& variables) {
  // With one process on each host, libtpu needs no help.
  if (place.size == 1) return;
  const TpuHost host = describe_tpu_host(tpus, place.size, variables);
  const auto need = [&](std::int64_t each) {
    if (each * place.size <= host.devices) return;
    refuse_placement(concat("this host has ", host.devices, " TPU chips, too few for ", place.size,
                            " ranks with ", each, " each: processes cannot share a chip"),
                     concat("start at most ", host.devices / each));
  };
  need(1);
  for (const char* name : {kVisibleChips, kTaskId}) {
    if (origin != Origin::launcher || !variables.has(name)) continue;
    refuse_placement(concat(name, " is set, but must differ between the ranks"), "unset it");
  }
  const int given_chips = std::ssize(split_list(variables.value(kVisibleChips).value_or("")));
  if (origin == Origin::rank && given_chips > 0) {
    if (given_chips * place.size > host.devices)
      refuse_placement(concat(kVisibleChips, " gives each of ", place.size, " ranks ", given_chips,
                              " of this host's ", host.devices, " chips"),
                       "unset it");
    offer_own(kVisibleChips, chips_of(place.rank, given_chips), origin, variables);
  }
  if (slice_is_described(variables)) return require_own_task(place, origin, variables);
  // Somebody has cut the host up already. Ray does so even when the parts add up to all of it.
  if (host.narrowed && origin != Origin::scheduler) {
    if (given_chips > 0) return;
    refuse_placement(
        "TPU_CHIPS_PER_HOST_BOUNDS describes a part of this host, and all ranks would take the "
        "same",
        concat("unset it, or give each rank its own ", kVisibleChips));
  }
  if (given_chips > 0 && given_chips * place.size != host.devices) {
    if (origin != Origin::scheduler) return;
    throw std::invalid_argument(concat("they hold ", given_chips * place.size, " of their host's ",
                                       host.devices, " chips"));
  }

  const auto grid = read_bounds(variables, kProcessBounds);
  const bool alone = grid && volume(*grid) == 1;
  auto share = read_bounds(variables, kChipsPerProcess);
  if (!share) share = alone ? Bounds{1, 1, 1} : even_share(host, place.size);
  need(volume(*share));
  if (alone && variables.has(kProcessPort))
    variables.replace(kProcessPort, std::to_string(kFirstTpuPort + place.rank));
  if (!alone) offer_peers(host, *share, place, origin, variables);
  variables.offer(kVisibleChips, chips_of(place.rank, static_cast<int>(volume(*share))));
  variables.offer(kChipsPerProcess, join(*share, ","));
}

}  // namespace closeranks::internal
