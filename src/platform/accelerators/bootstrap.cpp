#include "platform/accelerators/bootstrap.hpp"

#include <algorithm>
#include <stdexcept>

#include "base/settings.hpp"
#include "base/text.hpp"
#include "platform/accelerators/tpu_slice.hpp"

namespace closeranks::internal {
namespace {

std::optional<AcceleratorKind> forced_kind(const Variables& variables) {
  const auto forced = parse_accelerator_choice(variables.value(kAcceleratorSetting)).forced;
  return !forced && variables.has("JAX_FORCE_TPU_INIT") ? AcceleratorKind::tpu : forced;
}

/// Whether the user has told JAX or torch_xla to run on something else.
bool tpus_are_declined(const Variables& variables) {
  if (const auto device = variables.value("PJRT_DEVICE")) return *device != "TPU";
  return variables.value("JAX_PLATFORMS").value_or("tpu").find("tpu") == std::string::npos;
}

// The same as JAX's own, so that a program behaves alike whichever of the two comes first. The
// launch barrier is left to the framework: JAX turns it on, and torch_xla off to avoid hangs.
void offer_tpu_defaults(const Accelerators& tpus, const std::string& version,
                        Variables& variables) {
  variables.offer("GRPC_VERBOSITY", "ERROR");
  variables.offer("TPU_ML_PLATFORM", "closeranks");
  variables.offer("TPU_ML_PLATFORM_VERSION", version);
  variables.offer("ENABLE_RUNTIME_UPTIME_TELEMETRY", "1");
  variables.offer("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", "60");
  variables.offer("TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES", "256");
  variables.offer("JAX_PLATFORMS", "tpu,cpu");
  variables.offer("JAX_PJRT_CLIENT_CREATE_OPTIONS",
                  "ml_framework_name:closeranks;ml_framework_version:" + version);
  // Off a TPU host, libtpu would wait for a metadata server that is not there.
  if (tpus.chips.empty()) variables.offer("TPU_SKIP_MDS_QUERY", "1");
}

/// Hides no device: programs index them by LOCAL_RANK, and the engines reach their peers' directly.
void offer_device(const Accelerators& accelerators, const LocalPlace& place, Origin origin,
                  Variables& variables) {
  const int devices = accelerators.chips.empty() ? place.size : std::ssize(accelerators.visible);
  const bool list_may_be_own = origin == Origin::rank && !accelerators.restricted_by.empty();
  if (devices == 0 || (place.size > devices && forced_kind(variables) && !list_may_be_own)) {
    refuse_placement(concat(kAcceleratorSetting, "=", name_of(accelerators.kind),
                            " asks for a device for each of this host's ", place.size,
                            " ranks, but they can see ", devices),
                     "start fewer, or unset it to let ranks share devices");
  }
  const std::string device = std::to_string(place.rank % devices);
  if (accelerators.kind == AcceleratorKind::ascend) variables.offer("ASCEND_DEVICE_ID", device);
  if (place.size == 1) return;
  // Before driver R570 a process sees only the first MIG instance in its list.
  const auto listed = split_list(variables.value("CUDA_VISIBLE_DEVICES").value_or(""));
  if (devices > 1 && std::ssize(listed) == devices && listed[0].starts_with("MIG-")) {
    variables.replace("CUDA_VISIBLE_DEVICES", listed[place.rank % devices]);
    return variables.offer("JAX_LOCAL_DEVICE_IDS", "0");
  }
  if (accelerators.kind != AcceleratorKind::ascend) variables.offer("JAX_LOCAL_DEVICE_IDS", device);
  // torch takes it for a device's index, so it must not name one that is not there.
  if (place.size <= devices) variables.offer("LOCAL_RANK", device);
}

void offer_interface(AcceleratorKind kind, const std::vector<Interface>& interfaces,
                     Variables& variables) {
  const auto choice = variables.value("CLOSERANKS_INTERFACE");
  const bool hccl = kind == AcceleratorKind::ascend;
  if (!choice || (hccl && variables.has("HCCL_IF_IP"))) return;
  std::vector<std::string> names;
  for (const OfferedAddress& offer : addresses_to_offer(interfaces, {*choice})) {
    if (offer.forwarded != 0) continue;
    const auto& name = std::ranges::find(interfaces, offer.address, &Interface::address)->name;
    if (std::ranges::find(names, name) == names.end()) names.push_back(name);
  }
  if (names.empty()) return;
  // Without the "=", each would be a prefix.
  variables.offer(hccl ? "HCCL_SOCKET_IFNAME" : "NCCL_SOCKET_IFNAME", "=" + join(names, ","));
}

bool is_elastic(const Variables& variables) {
  return parse_switch("CLOSERANKS_ELASTIC", variables.value("CLOSERANKS_ELASTIC"));
}

std::optional<int> node_of_own_chip(const Accelerators& accelerators, const LocalPlace& place) {
  const int chips = std::ssize(accelerators.visible);
  if (!accelerators.ordered || place.size > chips) return std::nullopt;
  const int stride = accelerators.kind == AcceleratorKind::tpu ? chips / place.size : 1;
  return accelerators.visible[place.rank * stride].node;
}

}  // namespace

std::optional<Accelerators> choose_accelerators(const std::vector<Accelerators>& found,
                                                const Variables& variables) {
  if (parse_accelerator_choice(variables.value(kAcceleratorSetting)).none) return std::nullopt;
  if (const auto kind = forced_kind(variables)) {
    const auto match = std::ranges::find(found, *kind, &Accelerators::kind);
    return match != found.end() ? *match : Accelerators{*kind};
  }
  for (const Accelerators& each : found) {
    const bool tpu = each.kind == AcceleratorKind::tpu;
    if (tpu && (each.runtime.empty() || tpus_are_declined(variables))) continue;
    if (!each.visible.empty()) return each;
  }
  return std::nullopt;
}

Bootstrap plan_bootstrap(const Accelerators& accelerators, const std::vector<Interface>& interfaces,
                         const LocalPlace& place, Origin origin, Variables variables,
                         const std::string& version) {
  Bootstrap plan{.node = node_of_own_chip(accelerators, place)};
  if (accelerators.kind == AcceleratorKind::tpu) {
    offer_tpu_defaults(accelerators, version, variables);
    try {
      offer_tpu_slice(accelerators, place, origin, variables);
    } catch (const std::invalid_argument& error) {
      // What Ray has set works too, as slices of one actor each.
      if (origin != Origin::scheduler) throw;
      plan.warnings.push_back(concat("the actors' TPU chips do not form a slice: ", error.what()));
    }
  } else {
    if (origin != Origin::scheduler) offer_device(accelerators, place, origin, variables);
    offer_interface(accelerators.kind, interfaces, variables);
    // torch_npu reads this once, and by default its watchdog ends the survivors of a failure.
    if (accelerators.kind == AcceleratorKind::ascend && is_elastic(variables))
      variables.offer("TORCH_HCCL_ASYNC_ERROR_HANDLING", "0");
  }
  plan.changes = variables.changes();
  return plan;
}

}  // namespace closeranks::internal
