#include "platform/accelerators/tpu_slice.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>
#include <numeric>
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
  Bounds bounds;
  for (const auto& side : split_list(*text, by)) bounds.push_back(whole_number(side).value_or(0));
  if (bounds.size() == 2) bounds.push_back(1);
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

/// A host's TPUs, counted as the bus lists them.
struct TpuHost {
  int devices = 0;
  std::string generation;
  std::optional<Bounds> chips;
  bool narrowed = false;  ///< The bounds in the environment are those of a part of it.

  /// Generation 7 lists each half of a chip.
  int devices_per_chip() const { return generation == "7x" ? 2 : 1; }
};

TpuHost describe_tpu_host(const Accelerators& tpus, int ranks, const Variables& variables) {
  const auto given = read_bounds(variables, "TPU_CHIPS_PER_HOST_BOUNDS");
  TpuHost host{static_cast<int>(tpus.chips.size())};
  if (host.devices > 0) host.generation = tpus.chips.back().model;
  if (host.devices == 0) host.devices = given ? std::min<std::int64_t>(volume(*given), 64) : ranks;
  host.narrowed = given && volume(*given) * host.devices_per_chip() != host.devices;
  host.chips =
      given && !host.narrowed ? given : flat_bounds(host.devices / host.devices_per_chip());
  return host;
}

/// The hosts of the slice, and this one's index.
struct Workers {
  std::vector<std::string> names{"localhost"};
  int own = 0;
};

Workers find_workers(const LocalPlace& place, const std::optional<Bounds>& hosts,
                     const Variables& variables) {
  const auto names = split_list(variables.value(kHostNames).value_or(""));
  if (names.empty() && (hosts ? volume(*hosts) : place.hosts) > 1) {
    refuse_placement(
        "the TPU slice has several hosts, and closeranks asks no metadata server for them",
        concat("set ", kHostNames, ", ", kWorkerId, " and TPU_HOST_BOUNDS"));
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
                     "set TPU_HOST_BOUNDS or TPU_TOPOLOGY");
  }
  Bounds chips = *host.chips;
  for (int side = 0; side < 3; ++side) chips[side] *= (*hosts)[side];
  return chips;
}

Bounds even_share(const TpuHost& host, int ranks) {
  const int each = host.devices / ranks;
  const auto share = flat_bounds(each);
  if (!share || each * ranks != host.devices || (each > 1 && host.devices_per_chip() > 1)) {
    refuse_placement(
        concat(ranks, " ranks cannot share this host's ", host.devices, " TPU chips as one slice"),
        concat("start ", host.devices, ", or set ", kProcessBounds,
               "=1,1,1 to give each a chip that works alone"));
  }
  return *share;
}

void offer_peers(const TpuHost& host, const Bounds& share, const LocalPlace& place, Origin origin,
                 Variables& variables) {
  const auto hosts = host.narrowed ? std::nullopt : read_bounds(variables, "TPU_HOST_BOUNDS");
  const Workers workers = find_workers(place, hosts, variables);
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
    if (host.devices_per_chip() > 1) grid->push_back(host.devices_per_chip());
  }
  std::vector<std::string> addresses;
  for (const std::string& name : workers.names) {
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
  if (const auto given = variables.value(kProcessAddresses)) {
    if (const auto listed = split_list(*given).size(); listed != addresses.size()) {
      refuse_placement(concat(kProcessAddresses, " lists ", listed, actual), "unset it");
    }
    addresses = split_list(*given);
  }
  const int task = workers.own * place.size + place.rank;
  variables.offer(kProcessBounds, join(*grid, ","));
  variables.offer(kProcessAddresses, join(addresses, ","));
  variables.offer(kProcessPort, addresses[task].substr(addresses[task].rfind(':') + 1));
  variables.offer(kTaskId, std::to_string(task));
  variables.offer("PJRT_LOCAL_PROCESS_RANK", std::to_string(place.rank));
  variables.offer("PJRT_LOCAL_PROCESS_COUNT", std::to_string(place.size));
}

bool slice_is_described(const Variables& variables) {
  return std::ranges::all_of(
      std::vector{kVisibleChips, kTaskId, kProcessPort, kProcessAddresses, kProcessBounds},
      [&](const char* name) { return variables.has(name); });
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
  for (const char* name : {kVisibleChips, kTaskId, kProcessPort}) {
    if (origin != Origin::launcher || !variables.has(name)) continue;
    refuse_placement(concat(name, " is set, but must differ between the ranks"), "unset it");
  }
  if (slice_is_described(variables)) return;
  // Somebody has cut the host up already. Ray does so even when the parts add up to all of it.
  if (host.narrowed && origin != Origin::scheduler) return;
  const auto own = variables.value(kVisibleChips);
  if (own && std::ssize(split_list(*own)) * place.size != host.devices) return;

  const auto grid = read_bounds(variables, kProcessBounds);
  const bool alone = grid && volume(*grid) == 1;
  auto share = read_bounds(variables, kChipsPerProcess);
  if (!share) share = alone ? Bounds{1, 1, 1} : even_share(host, place.size);
  need(volume(*share));
  if (!alone) offer_peers(host, *share, place, origin, variables);
  std::vector<int> chips(volume(*share));
  std::iota(chips.begin(), chips.end(), place.rank * static_cast<int>(chips.size()));
  variables.offer(kVisibleChips, join(chips, ","));
  variables.offer(kChipsPerProcess, join(*share, ","));
}

}  // namespace closeranks::internal
