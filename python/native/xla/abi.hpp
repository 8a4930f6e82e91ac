#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

// The part of the C ABI of XLA's foreign function interface that a handler needs. It is declared
// here so that the module builds without jaxlib; tests/python/jax_adapter/xla_abi_check.hpp
// compares the two. XLA may append fields to a struct, so each starts with its size.
namespace closeranks::python::xla {

inline constexpr int kMajorVersion = 0;
inline constexpr int kMinorVersion = 3;

inline constexpr int kMetadataExtension = 1;
inline constexpr int kArrayAttribute = 1;
inline constexpr int kInt64 = 5;
inline constexpr int kAborted = 10;

struct Error;
struct Future;

struct Extension {
  std::size_t struct_size;
  int type;
  Extension* next;
};

struct Version {
  std::size_t struct_size;
  Extension* extension_start;
  int major_version;
  int minor_version;
};

struct Metadata {
  std::size_t struct_size;
  Version api_version;
  std::uint32_t traits;
};

struct MetadataExtension {
  Extension extension_base;
  Metadata* metadata;
};

struct ErrorArguments {
  std::size_t struct_size;
  Extension* extension_start;
  const char* message;
  int errc;
};

/// Only `fail_future` reads the error.
struct FutureArguments {
  std::size_t struct_size;
  Extension* extension_start;
  Future* future;
  Error* error;
};

struct Api {
  std::size_t struct_size;
  Extension* extension_start;
  Version api_version;
  const void* internal_api;
  Error* (*create_error)(ErrorArguments*);
  std::array<void*, 12> unused;
  Error* (*create_future)(FutureArguments*);
  Error* (*finish_future)(FutureArguments*);
  Error* (*fail_future)(FutureArguments*);
};

struct Buffer {
  std::size_t struct_size;
  Extension* extension_start;
  int dtype;
  void* data;
  std::int64_t rank;
  std::int64_t* dims;
};

/// A call's operands, or its results.
struct Buffers {
  std::size_t struct_size;
  Extension* extension_start;
  std::int64_t size;
  int* types;
  Buffer** buffers;
};

struct ArrayAttribute {
  int dtype;
  std::size_t size;
  void* data;
};

struct Attributes {
  std::size_t struct_size;
  Extension* extension_start;
  std::int64_t size;
  int* types;
  void** names;
  void** attrs;
};

struct CallFrame {
  std::size_t struct_size;
  Extension* extension_start;
  const Api* api;
  void* ctx;
  int stage;
  Buffers args;
  Buffers rets;
  Attributes attrs;
  Future* future;  ///< Set by a handler that returns before its call has ended.
};

}  // namespace closeranks::python::xla
