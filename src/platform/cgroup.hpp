#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace closeranks::internal {

/// The tightest limit, in CPUs, on this process's cgroup (v1 or v2) and its visible ancestors;
/// nothing if there is none. Reads /proc and the cgroup mounts under `root`.
std::optional<double> read_cpu_quota(const std::filesystem::path& root = "/");

/// Likewise for memory, in bytes.
std::optional<std::uint64_t> read_memory_limit(const std::filesystem::path& root = "/");

}  // namespace closeranks::internal
