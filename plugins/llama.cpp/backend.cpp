// A ggml device that is the CPU device in all but its name, and whose registry has a communicator.

#include <ggml-backend-impl.h>
#include <ggml-version.h>

#include <cerrno>
#include <string>
#include <string_view>

#include "communicator.hpp"

namespace ggml_closeranks {
namespace {

constexpr const char* kName = "closeranks";

ggml_backend_dev_t cpu = nullptr;
ggml_backend_device device;
ggml_backend_reg registry;

// The server takes GPUs unless it is told otherwise. A client would give a GPU part of the model.
enum ggml_backend_dev_type device_type(ggml_backend_dev_t /*device*/) {
  const bool in_server = std::string_view(program_invocation_short_name).ends_with("rpc-server");
  return in_server ? GGML_BACKEND_DEVICE_TYPE_GPU : GGML_BACKEND_DEVICE_TYPE_CPU;
}

void device_properties(ggml_backend_dev_t self, ggml_backend_dev_props* properties) {
  ggml_backend_dev_get_props(cpu, properties);
  properties->name = kName;
  properties->type = device_type(self);
}

// The server finds the registry through the backend's device.
ggml_backend_t init_backend(ggml_backend_dev_t self, const char* parameters) {
  ggml_backend_t backend = ggml_backend_dev_init(cpu, parameters);
  if (backend != nullptr) backend->device = self;
  return backend;
}

void* find_function(ggml_backend_reg_t /*registry*/, const char* name) {
  const std::string_view wanted = name;
  if (wanted == "ggml_backend_comm_init_rank") return reinterpret_cast<void*>(comm_init_rank);
  if (wanted == "ggml_backend_comm_free") return reinterpret_cast<void*>(comm_free);
  if (wanted == "ggml_backend_comm_allreduce_tensor") {
    return reinterpret_cast<void*>(comm_allreduce_tensor);
  }
  return ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu), name);
}

// ggml changes its private structs without raising GGML_BACKEND_API_VERSION.
bool is_built_for_this_ggml() {
  const std::string expected = GGML_VERSION " (commit " GGML_COMMIT ")";
  const std::string found = std::string(ggml_version()) + " (commit " + ggml_commit() + ")";
  if (found == expected) return true;
  print_error("this backend was built for ggml " + expected + ", but the program has ggml " +
              found + "; build the backend again, against this llama.cpp");
  return false;
}

ggml_backend_reg_t init() {
  if (!is_built_for_this_ggml() || !read_wire_setting()) return nullptr;
  cpu = ggml_backend_dev_by_name("CPU");
  if (cpu == nullptr) {
    print_error("ggml has no CPU backend, on which this backend computes");
    return nullptr;
  }
  device = *cpu;
  device.reg = &registry;
  device.iface.get_name = [](ggml_backend_dev_t) { return kName; };
  device.iface.get_type = device_type;
  device.iface.get_props = device_properties;
  device.iface.init_backend = init_backend;

  registry.api_version = GGML_BACKEND_API_VERSION;
  registry.iface.get_name = [](ggml_backend_reg_t) { return kName; };
  registry.iface.get_device_count = [](ggml_backend_reg_t) { return size_t{1}; };
  registry.iface.get_device = [](ggml_backend_reg_t, size_t) { return &device; };
  registry.iface.get_proc_address = find_function;
  return &registry;
}

}  // namespace
}  // namespace ggml_closeranks

extern "C" [[gnu::visibility("default")]] ggml_backend_reg_t ggml_backend_init() {
  return ggml_closeranks::init();
}
