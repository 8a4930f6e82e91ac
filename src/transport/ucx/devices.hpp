#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace closeranks::internal {

/// Sorted, and named as UCX names them: "mlx5_0:1".
std::vector<std::string> active_rdma_ports(const std::filesystem::path& sysfs);

/// Starts UCX and tells whether it has opened the device. False if UCX cannot start.
bool ucx_drives(const std::string& device);

}  // namespace closeranks::internal
