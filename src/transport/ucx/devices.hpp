#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "platform/network/interfaces.hpp"

namespace closeranks::internal {

/// Sorted, and named as UCX names them: "mlx5_0:1".
std::vector<std::string> active_rdma_ports(const std::filesystem::path& sysfs);

/// The devices that UCX may use: the interfaces that `choice` names and their RDMA ports, or else
/// the interface that leads to the rendezvous and all RDMA ports. Empty if neither is known. UCX
/// would also take a container bridge, whose address may be the same on every host.
std::vector<std::string> ucx_devices(const std::vector<Interface>& own,
                                     const InterfaceChoice& choice,
                                     const std::filesystem::path& sysfs);

/// Starts UCX and tells whether it has opened the device. False if UCX cannot start.
bool ucx_drives(const std::string& device);

}  // namespace closeranks::internal
