// The part of MPItrampoline's ABI that XLA's CPU collectives use, in the way that they use it. It
// is no general MPI. jaxlib loads it with RTLD_DEEPBIND, which would go round a preloaded malloc,
// so it allocates nothing and leaves the work to the Python module.

#include <Python.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

#include "xla_calls.hpp"

namespace {

using closeranks::DType;
using closeranks::Op;
using closeranks::python::XlaCalls;
using closeranks::python::XlaGroup;
using closeranks::python::XlaTransfer;

/// A datatype or an operator. Zero is the value of those that are not implemented.
using Handle = std::uintptr_t;

constexpr int kSuccess = 0;
constexpr int kFailure = 1;
constexpr int kErrorStringBytes = 512;

XlaCalls* calls = nullptr;

template <class Enum>
constexpr Handle handle_of(Enum value) {
  return static_cast<Handle>(value) + 1;
}

[[noreturn]] void give_up(const char* subject, const char* complaint) {
  std::fprintf(stderr, "closeranks: %s %s\n", subject, complaint);
  std::_Exit(1);
}

}  // namespace

// Callers often ignore MPI's error codes, so this ends the process, as MPI does by default.
[[noreturn]] void refuse(const char* name) {
  give_up(name, "is not implemented: `closeranks run --jax` provides only what JAX uses of MPI");
}

namespace {

template <class Enum>
Enum from_handle(Handle handle) {
  if (handle == 0) refuse("this MPI datatype or operator");
  return static_cast<Enum>(handle - 1);
}

// XLA narrows its sizes to int unchecked, so those from 2^31 arrive negative. A program with one
// of 2^32 or more is refused when it is compiled, by closeranks._xla_sizes.
std::size_t widen(int count) { return static_cast<unsigned>(count); }

int status_of(bool succeeded) { return succeeded ? kSuccess : kFailure; }

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
#pragma GCC visibility push(default)
extern "C" {

int mpiwrapper_version_major = 2;
int mpiwrapper_version_minor = 0;
int mpiwrapper_version_patch = 0;
int mpiabi_version_major = 2;
int mpiabi_version_minor = 9;
int mpiabi_version_patch = 0;

void mpiwrapper_export_fortran_constants_() {}

int MPIABI_SUCCESS = kSuccess;
XlaGroup* MPIABI_COMM_WORLD = nullptr;

Handle MPIABI_BYTE = handle_of(DType::uint8);
Handle MPIABI_INT8_T = handle_of(DType::int8);
Handle MPIABI_INT16_T = handle_of(DType::int16);
Handle MPIABI_INT32_T = handle_of(DType::int32);
Handle MPIABI_INT64_T = handle_of(DType::int64);
Handle MPIABI_UINT8_T = handle_of(DType::uint8);
Handle MPIABI_UINT16_T = handle_of(DType::uint16);
Handle MPIABI_UINT32_T = handle_of(DType::uint32);
Handle MPIABI_UINT64_T = handle_of(DType::uint64);
Handle MPIABI_FLOAT = handle_of(DType::float32);
Handle MPIABI_DOUBLE = handle_of(DType::float64);
Handle MPIABI_C_COMPLEX = handle_of(DType::complex64);
Handle MPIABI_C_DOUBLE_COMPLEX = handle_of(DType::complex128);

Handle MPIABI_SUM = handle_of(Op::sum);
Handle MPIABI_PROD = handle_of(Op::prod);
Handle MPIABI_MIN = handle_of(Op::min);
Handle MPIABI_MAX = handle_of(Op::max);

int MPIABI_Get_library_version(char* text, int* length) {
  *length = std::sprintf(text, "closeranks");
  return kSuccess;
}

int MPIABI_Init_thread(int* /*argc*/, char*** /*argv*/, int required, int* provided) {
  const PyGILState_STATE gil = PyGILState_Ensure();
  calls = static_cast<XlaCalls*>(PyCapsule_Import(XlaCalls::kCapsule, 0));
  if (calls == nullptr) {
    PyErr_Print();
    give_up("--jax", "needs closeranks in the Python that runs JAX");
  }
  calls->start();
  PyGILState_Release(gil);
  *provided = required;
  return kSuccess;
}

int MPIABI_Finalize() {
  const PyGILState_STATE gil = PyGILState_Ensure();
  calls->finish();
  PyGILState_Release(gil);
  return kSuccess;
}

// XLA calls from its pool of threads, but refuses to unless they claim to be the main one.
int MPIABI_Is_thread_main(int* flag) {
  *flag = 1;
  return kSuccess;
}

int MPIABI_Error_string(int /*code*/, char* text, int* length) {
  *length = std::sprintf(text, "closeranks: %.*s", kErrorStringBytes - 16, calls->last_error());
  return kSuccess;
}

int MPIABI_Comm_split(XlaGroup* parent, int color, int key, XlaGroup** group) {
  if (parent != nullptr) refuse("MPI_Comm_split of a group");
  *group = calls->split(color, key);
  return kSuccess;
}

int MPIABI_Comm_free(XlaGroup** group) {
  calls->release(*group);
  *group = nullptr;
  return kSuccess;
}

int MPIABI_Comm_rank(XlaGroup* group, int* rank) {
  *rank = calls->rank(group);
  return kSuccess;
}

int MPIABI_Comm_size(XlaGroup* group, int* size) {
  *size = calls->size(group);
  return kSuccess;
}

int MPIABI_Allreduce(const void* input, void* output, int count, Handle type, Handle op,
                     XlaGroup* group) {
  return status_of(calls->all_reduce(*group, input, output, widen(count), from_handle<DType>(type),
                                     from_handle<Op>(op)));
}

int MPIABI_Reduce_scatter(const void* input, void* output, const int* counts, Handle type,
                          Handle op, XlaGroup* group) {
  // XLA's counts are all equal, and there are none for a group that failed to form.
  const std::size_t count = calls->size(group) > 0 ? widen(counts[0]) : 0;
  return status_of(calls->reduce_scatter(*group, input, output, count, from_handle<DType>(type),
                                         from_handle<Op>(op)));
}

int MPIABI_Allgather(const void* input, int count, Handle type, void* output, int /*same_count*/,
                     Handle /*same_type*/, XlaGroup* group) {
  return status_of(
      calls->all_gather(*group, input, output, widen(count), from_handle<DType>(type)));
}

int MPIABI_Isend(const void* input, int count, Handle type, int destination, int tag,
                 XlaGroup* group, XlaTransfer** transfer) {
  *transfer = calls->send(*group, input, widen(count), from_handle<DType>(type), destination, tag);
  return status_of(*transfer != nullptr);
}

int MPIABI_Irecv(void* output, int count, Handle type, int source, int tag, XlaGroup* group,
                 XlaTransfer** transfer) {
  *transfer = calls->recv(*group, output, widen(count), from_handle<DType>(type), source, tag);
  return status_of(*transfer != nullptr);
}

int MPIABI_Wait(XlaTransfer** transfer, void* /*ignored_status*/) {
  const bool succeeded = calls->wait(*transfer);
  *transfer = nullptr;
  return status_of(succeeded);
}

int MPIABI_Sendrecv(const void* input, int input_count, Handle input_type, int destination,
                    int input_tag, void* output, int output_count, Handle output_type, int source,
                    int output_tag, XlaGroup* group, void* /*ignored_status*/) {
  XlaTransfer* incoming = nullptr;
  XlaTransfer* outgoing = nullptr;
  MPIABI_Irecv(output, output_count, output_type, source, output_tag, group, &incoming);
  if (incoming == nullptr) return kFailure;
  MPIABI_Isend(input, input_count, input_type, destination, input_tag, group, &outgoing);
  const bool sent = outgoing != nullptr && calls->wait(outgoing);
  return status_of(calls->wait(incoming) && sent);
}

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)
