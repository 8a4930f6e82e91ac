#include "communicator.hpp"

#include <closeranks/closeranks.h>

#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>

#include "network.hpp"

namespace ggml_closeranks {
namespace {

/// Long enough for a closed connection to be noticed, and short enough for the next client.
constexpr double kLastBarrierSeconds = 1;

closeranks_wire wire = CLOSERANKS_WIRE_NONE;

struct Communicator {
  closeranks_comm* comm = nullptr;
  bool failed = false;
};

struct AllGather {
  ggml_backend_comm_bootstrap_callback callback;
  void* data;
};

int run_all_gather(const void* mine, void* all, size_t length, void* context) {
  const auto& all_gather = *static_cast<AllGather*>(context);
  return all_gather.callback(all_gather.data, mine, all, length) ? 0 : 1;
}

bool succeeded(closeranks_status status) {
  if (status != CLOSERANKS_OK) print_error(closeranks_error_message());
  return status == CLOSERANKS_OK;
}

}  // namespace

void print_error(const std::string& text) {
  std::fprintf(stderr, "closeranks: %s\n", text.c_str());
}

bool read_wire_setting() {
  const std::map<std::string, closeranks_wire> wires{
      {"", CLOSERANKS_WIRE_NONE},     {"none", CLOSERANKS_WIRE_NONE},
      {"e4m3", CLOSERANKS_WIRE_E4M3}, {"e5m2", CLOSERANKS_WIRE_E5M2},
      {"hif8", CLOSERANKS_WIRE_HIF8}, {"int8", CLOSERANKS_WIRE_INT8}};
  const char* value = std::getenv("GGML_CLOSERANKS_WIRE");
  const std::string given = value != nullptr ? value : "";
  std::string name;
  for (const unsigned char letter : given) {
    if (std::isspace(letter) == 0) name += static_cast<char>(std::tolower(letter));
  }
  const auto found = wires.find(name);
  if (found == wires.end()) {
    print_error("GGML_CLOSERANKS_WIRE is '" + given +
                "', but must be none, e4m3, e5m2, hif8 or int8");
    return false;
  }
  wire = found->second;
  return true;
}

void* comm_init_rank(ggml_backend_t /*backend*/, int rank, int size,
                     ggml_backend_comm_bootstrap_callback all_gather, void* all_gather_data) {
  // llama.cpp cannot go on without a server, so an elastic call would only cost time.
  const closeranks_options options{sizeof options, CLOSERANKS_ELASTIC_OFF, 0};
  AllGather context{all_gather, all_gather_data};
  auto joined = std::make_unique<Communicator>();
  keep_to_the_servers_network();
  // A failure ends the first sum. Given no communicator, the client would go on without closeranks.
  joined->failed = !succeeded(
      closeranks_init_rank(rank, size, run_all_gather, &context, &options, &joined->comm));
  return joined.release();
}

// The CPU backend computes before it returns, so the partial sum is ready.
bool comm_allreduce_tensor(void* context, ggml_tensor** tensors) {
  auto& self = *static_cast<Communicator*>(context);
  if (self.failed) return false;
  const ggml_tensor* tensor = tensors[0];
  if (tensor->type != GGML_TYPE_F32 || !ggml_is_contiguously_allocated(tensor)) {
    print_error(std::string("cannot sum '") + tensor->name + "': it is not dense float32");
    self.failed = true;
    return false;
  }
  const closeranks_call_options options{sizeof options, wire, 0, nullptr, nullptr};
  self.failed = !succeeded(closeranks_all_reduce(self.comm, tensor->data, tensor->data,
                                                 ggml_nelements(tensor), CLOSERANKS_FLOAT32,
                                                 CLOSERANKS_SUM, &options, nullptr));
  return !self.failed;
}

void comm_free(void* context) {
  const std::unique_ptr<Communicator> self(static_cast<Communicator*>(context));
  // The client aborts when a server dies, often before the other servers are in a sum.
  if (!self->failed &&
      closeranks_barrier(self->comm, kLastBarrierSeconds, nullptr) == CLOSERANKS_RANK_FAILURE) {
    print_error(closeranks_error_message());
  }
  closeranks_close(self->comm);
}

}  // namespace ggml_closeranks
