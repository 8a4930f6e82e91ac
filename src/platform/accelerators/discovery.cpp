#include "platform/accelerators/discovery.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <span>
#include <string_view>
#include <utility>

#include "platform/accelerators/runtimes.hpp"
#include "platform/parsing.hpp"

namespace closeranks::internal {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPciFolder = "sys/bus/pci/devices";

struct PciModel {
  std::string_view id;
  const char* name;
};

// Both vendors sell network cards and more under the same id, so only listed devices count.
constexpr std::string_view kGoogle = "0x1ae0";
constexpr auto kTpuModels = std::to_array<PciModel>({
    {"0x0027", "v3"},  // v2 has this id too
    {"0x0056", "plc"},
    {"0x005e", "v4"},
    {"0x0062", "v5p"},
    {"0x0063", "v5e"},
    {"0x006f", "v6e"},
    {"0x0076", "7x"},
    {"0x0083", "8i"},
    {"0x007c", "8t"},
});
constexpr std::string_view kHuawei = "0x19e5";
constexpr auto kAscendModels = std::to_array<PciModel>({
    {"0xd100", "310"},
    {"0xd500", "310P"},
    {"0xd801", "910"},
    {"0xd802", "910B"},
    {"0xd803", "910_93"},
});
constexpr std::string_view kNvidia = "0x10de";
// Unlike a card's audio function or an NVSwitch.
constexpr std::string_view kDisplayClass = "0x03";

bool is_present(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(path, unreadable);
}

Chip chip_at(const fs::path& root, const std::string& address, const std::string& model) {
  // The file holds -1 where the firmware does not say.
  return {model, address, whole_number(read_line(root / kPciFolder / address / "numa_node"))};
}

std::vector<Chip> listed_chips(const fs::path& root, std::string_view vendor,
                               std::span<const PciModel> models) {
  std::vector<Chip> chips;
  for (const fs::path& device : entries_of(root / kPciFolder)) {
    if (read_line(device / "vendor") != vendor) continue;
    const std::string id = read_line(device / "device");
    for (const PciModel& model : models) {
      if (model.id == id) chips.push_back(chip_at(root, device.filename(), model.name));
    }
  }
  return chips;
}

/// The N of each entry named <prefix>N, ascending.
std::vector<int> numbered_entries(const fs::path& folder, std::string_view prefix) {
  std::vector<int> numbers;
  for (const fs::path& entry : entries_of(folder)) {
    const std::string name = entry.filename();
    if (!name.starts_with(prefix)) continue;
    if (const auto number = whole_number(name.substr(prefix.size()))) numbers.push_back(*number);
  }
  std::sort(numbers.begin(), numbers.end());
  return numbers;
}

/// A container sees the whole bus but only some device files, with no way to match the two.
void keep_reachable(Accelerators& found, std::size_t device_files) {
  if (device_files == found.chips.size()) return;
  found.unreachable = std::max<int>(0, std::ssize(found.chips) - static_cast<int>(device_files));
  const Chip any{found.chips.empty() ? "" : found.chips.front().model};
  found.chips.assign(device_files, any);
}

Accelerators find_tpus(const fs::path& root) {
  return {AcceleratorKind::tpu, listed_chips(root, kGoogle, kTpuModels)};
}

Accelerators find_ascends(const fs::path& root) {
  // The driver's numbers need not follow the bus.
  Accelerators found{AcceleratorKind::ascend, listed_chips(root, kHuawei, kAscendModels), false};
  keep_reachable(found, numbered_entries(root / "dev", "davinci").size() +
                            numbered_entries(root / "dev", "vdavinci").size());
  return found;
}

Accelerators find_nvidia_gpus(const fs::path& root) {
  Accelerators found{AcceleratorKind::nvidia};
  const std::vector<int> minors = numbered_entries(root / "dev", "nvidia");
  std::vector<Chip> matched;
  for (const fs::path& device : entries_of(root / kPciFolder)) {
    if (read_line(device / "vendor") != kNvidia) continue;
    if (!read_line(device / "class").starts_with(kDisplayClass)) continue;
    const fs::path about = root / "proc/driver/nvidia/gpus" / device.filename() / "information";
    found.chips.push_back(chip_at(root, device.filename(), read_line(about, "Model:")));
    const int minor = whole_number(read_line(about, "Device Minor:")).value_or(-1);
    if (std::ranges::binary_search(minors, minor)) matched.push_back(found.chips.back());
  }
  keep_reachable(found, minors.size());
  if (matched.size() == minors.size()) found.chips = matched;
  // CUDA puts the fastest first, and equals in the order of the bus.
  found.ordered = std::ranges::all_of(
      found.chips, [&](const Chip& chip) { return chip.model == found.chips.front().model; });
  return found;
}

Accelerators find_amd_gpus(const fs::path& root) {
  Accelerators found{AcceleratorKind::amd};
  const fs::path nodes = root / "sys/class/kfd/kfd/topology/nodes";
  for (const int node : numbered_entries(nodes, "")) {
    const fs::path properties = nodes / std::to_string(node) / "properties";
    const auto number = [&](const char* key) {
      return static_cast<unsigned>(whole_number(read_line(properties, key)).value_or(0));
    };
    if (number("simd_count ") == 0) continue;  // A CPU.
    const unsigned location = number("location_id ");
    const unsigned target = number("gfx_target_version ");
    std::array<char, 32> address{};
    std::array<char, 32> model{};
    std::snprintf(address.data(), address.size(), "%04x:%02x:%02x.%x", number("domain "),
                  location >> 8, (location >> 3) & 31, location & 7);
    std::snprintf(model.data(), model.size(), "gfx%u%x%x", target / 10000, target / 100 % 100,
                  target % 100);
    found.chips.push_back(chip_at(root, address.data(), target == 0 ? "" : model.data()));
  }
  if (!is_present(root / "dev/kfd")) keep_reachable(found, 0);
  return found;
}

/// In the order in which the runtime applies them.
std::vector<const char*> visibility_variables(AcceleratorKind kind, const Variables& variables) {
  if (kind == AcceleratorKind::tpu) return {"TPU_VISIBLE_CHIPS"};
  if (kind == AcceleratorKind::ascend) return {"ASCEND_RT_VISIBLE_DEVICES"};
  if (kind == AcceleratorKind::nvidia) return {"CUDA_VISIBLE_DEVICES"};
  return {"ROCR_VISIBLE_DEVICES",
          variables.has("HIP_VISIBLE_DEVICES") ? "HIP_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES"};
}

/// As in CUDA, the list ends at the first item that names no chip.
std::vector<Chip> select_chips(const std::vector<Chip>& chips, const std::string& list) {
  std::vector<Chip> selected;
  if (chips.empty()) return selected;
  for (const std::string& item : split_list(list)) {
    if (item.starts_with("GPU-") || item.starts_with("MIG-")) {
      selected.emplace_back();  // Only the driver knows which this is.
      continue;
    }
    const auto index = whole_number(item);
    if (!index || *index >= std::ssize(chips)) break;
    selected.push_back(chips[*index]);
  }
  return selected;
}

}  // namespace

std::vector<Accelerators> discover_accelerators(const Variables& variables,
                                                const std::vector<std::string>& python_path,
                                                const fs::path& root) {
  std::vector<Accelerators> kinds;
  for (const auto find : {find_tpus, find_ascends, find_nvidia_gpus, find_amd_gpus}) {
    Accelerators found = find(root);
    const bool absent = found.chips.empty() && found.unreachable == 0;
    const bool gpu = found.kind == AcceleratorKind::nvidia || found.kind == AcceleratorKind::amd;
    if (absent && !(gpu && is_present(root / "dev/dxg"))) continue;
    found.runtime = find_runtime(found.kind, variables, python_path, root);
    if (absent) {
      // WSL 2 has that one file for all GPUs, and only the runtime tells their vendor.
      if (found.runtime.empty()) continue;
      found.chips.emplace_back();
    }
    found.visible = found.chips;
    for (const char* name : visibility_variables(found.kind, variables)) {
      if (!variables.has(name)) continue;
      found.restricted_by = name;
      found.visible = select_chips(found.visible, variables.value(name).value_or(""));
    }
    kinds.push_back(std::move(found));
  }
  return kinds;
}

}  // namespace closeranks::internal
