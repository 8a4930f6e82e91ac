#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace closeranks::internal {

/// In the order in which a host with several kinds prefers them.
enum class AcceleratorKind : std::uint8_t { tpu, ascend, nvidia, amd };

const char* name_of(AcceleratorKind kind);

inline constexpr const char* kAcceleratorSetting = "CLOSERANKS_ACCELERATOR";

struct AcceleratorChoice {
  bool none = false;
  std::optional<AcceleratorKind> forced;
};

/// It is apart from Settings because a launcher reads it from the environment of its ranks. Throws
/// std::invalid_argument for a bad value.
AcceleratorChoice parse_accelerator_choice(const std::optional<std::string>& value);

}  // namespace closeranks::internal
