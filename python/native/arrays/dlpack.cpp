#include "arrays/dlpack.hpp"

#include <cstdlib>
#include <new>
#include <stdexcept>

#include "arrays/make_array.hpp"
#include "closeranks/errors.hpp"
#include "support/objects.hpp"

namespace closeranks::python {
namespace {

using Code = nb::dlpack::dtype_code;

struct VersionedTensor {
  static constexpr std::uint64_t kReadOnly = 1;
  static constexpr std::uint64_t kCopied = 2;

  std::uint32_t major_version;
  std::uint32_t minor_version;
  void* context;
  void* deleter;
  std::uint64_t flags;
  nb::dlpack::dltensor tensor;
};

struct KnownType {
  Code code;
  int bits;
  DType dtype;
};

constexpr auto kKnownTypes = std::to_array<KnownType>({
    {Code::Float, 32, DType::float32},
    {Code::Bfloat, 16, DType::bfloat16},
    {Code::Float, 16, DType::float16},
    {Code::Float, 64, DType::float64},
    {Code::Int, 64, DType::int64},
    {Code::Int, 32, DType::int32},
    {Code::Int, 16, DType::int16},
    {Code::Int, 8, DType::int8},
    {Code::UInt, 8, DType::uint8},
    {Code::UInt, 16, DType::uint16},
    {Code::UInt, 32, DType::uint32},
    {Code::UInt, 64, DType::uint64},
    {Code::Bool, 8, DType::boolean},
    {Code::Complex, 64, DType::complex64},
    {Code::Complex, 128, DType::complex128},
    {Code::Float8_E4M3FN, 8, DType::float8_e4m3fn},
    {Code::Float8_E4M3FNUZ, 8, DType::float8_e4m3fnuz},
    {Code::Float8_E5M2, 8, DType::float8_e5m2},
    {Code::Float8_E5M2FNUZ, 8, DType::float8_e5m2fnuz},
});

void* capsule_pointer(nb::handle capsule, const char* label) {
  if (PyCapsule_IsValid(capsule.ptr(), label) == 0) return nullptr;
  return PyCapsule_GetPointer(capsule.ptr(), label);
}

nb::object request_capsule(nb::handle object, const char* name) try {
  try {
    return object.attr("__dlpack__")(nb::arg("max_version") = nb::make_tuple(1, 0));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return object.attr("__dlpack__")();  // A producer from before DLPack 1.0.
} catch (const nb::python_error& error) {
  if (!error.matches(PyExc_BufferError)) throw;
  throw TypeError(internal::concat(name, " cannot be had as DLPack: ", reason_of(error.value())));
}

DType dtype_from_dlpack(nb::dlpack::dtype dtype) {
  for (const KnownType& known : kKnownTypes) {
    if (static_cast<Code>(dtype.code) == known.code && dtype.bits == known.bits &&
        dtype.lanes == 1) {
      return known.dtype;
    }
  }
  return DType::opaque;
}

/// In elements.
std::int64_t stride_of(const nb::dlpack::dltensor& tensor, int dim) {
  if (tensor.strides != nullptr) return tensor.strides[dim];
  std::int64_t stride = 1;
  for (int inner = dim + 1; inner < tensor.ndim; ++inner) stride *= tensor.shape[inner];
  return stride;
}

// Managed memory is left out: only its device's stream can say when its values are ready.
bool in_host_memory(const nb::dlpack::dltensor& tensor) {
  const int device = tensor.device.device_type;
  return borrows_host_memory &&
         (device == nb::device::cpu::value || device == nb::device::cuda_host::value ||
          device == nb::device::rocm_host::value);
}

}  // namespace

const DlpackExchange* find_exchange(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  const auto* table = static_cast<DlpackExchange*>(capsule_pointer(capsule, "dlpack_exchange_api"));
  return table != nullptr && table->major_version == 1 && table->view != nullptr ? table : nullptr;
}

// The capsule is left unconsumed, so it frees the tensor itself when it goes.
Exported export_dlpack(nb::handle object, const char* name) {
  const nb::object capsule = request_capsule(object, name);
  if (const void* plain = capsule_pointer(capsule, "dltensor")) {
    // This form cannot say whether it may be written, so NumPy too takes it as read-only.
    return {capsule, static_cast<const nb::dlpack::dltensor*>(plain), false};
  }
  const auto* versioned =
      static_cast<const VersionedTensor*>(capsule_pointer(capsule, "dltensor_versioned"));
  if (versioned == nullptr || versioned->major_version != 1) {
    throw TypeError(internal::concat(name, ".__dlpack__() did not give a DLPack 1.x capsule"));
  }
  constexpr std::uint64_t kUnwritable = VersionedTensor::kReadOnly | VersionedTensor::kCopied;
  return {capsule, &versioned->tensor, (versioned->flags & kUnwritable) == 0};
}

nb::object allocate_dlpack(nb::dlpack::dtype dtype, std::size_t item_size,
                           const std::vector<std::int64_t>& shape) {
  const std::vector<std::size_t> extents(shape.begin(), shape.end());
  std::size_t bytes = item_size;
  for (const std::size_t extent : extents) {
    if (__builtin_mul_overflow(bytes, extent, &bytes)) throw std::bad_alloc();
  }
  // JAX copies memory that is less aligned than this.
  void* data = nullptr;
  if (posix_memalign(&data, internal::kCacheLine, bytes + 1) != 0) throw std::bad_alloc();
  const nb::capsule owner(data, [](void* memory) noexcept { std::free(memory); });
  return nb::ndarray<nb::array_api>(data, extents.size(), extents.data(), owner, nullptr, dtype,
                                    nb::device::cpu::value)
      .cast();
}

Array view_dlpack(const nb::dlpack::dltensor& tensor, bool writable, const char* name) {
  if (!in_host_memory(tensor)) {
    throw std::invalid_argument(internal::concat(name, " is not in CPU memory"));
  }
  const int bits = tensor.dtype.bits * tensor.dtype.lanes;
  if (bits % 8 != 0) {
    throw TypeError(internal::concat(name, " has elements that are not whole bytes"));
  }
  const internal::ItemType type{
      dtype_from_dlpack(tensor.dtype),
      static_cast<std::uint32_t>(tensor.dtype.code << 8 | tensor.dtype.bits),
      static_cast<std::size_t>(bits / 8)};
  auto* data = static_cast<std::byte*>(tensor.data);
  return make_array(data == nullptr ? data : data + tensor.byte_offset, writable, type, tensor.ndim,
                    [&](int dim) {
                      return Array::Axis{tensor.shape[dim], stride_of(tensor, dim) * (bits / 8)};
                    });
}

}  // namespace closeranks::python
