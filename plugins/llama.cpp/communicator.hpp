#pragma once

#include <ggml-backend.h>

#include <string>

// The functions that ggml-rpc-server asks a backend for. Each prints the cause of a failure.
namespace ggml_closeranks {

void* comm_init_rank(ggml_backend_t backend, int rank, int size,
                     ggml_backend_comm_bootstrap_callback all_gather, void* all_gather_data);
/// Sums `tensors[0]` in place.
bool comm_allreduce_tensor(void* context, ggml_tensor** tensors);
void comm_free(void* context);

/// Reads GGML_CLOSERANKS_WIRE, and returns whether its value is good.
bool read_wire_setting();

void print_error(const std::string& text);

}  // namespace ggml_closeranks
