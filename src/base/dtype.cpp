#include "base/dtype.hpp"

#include <algorithm>
#include <array>
#include <span>
#include <stdexcept>

#include "base/text.hpp"

namespace closeranks::internal {
namespace {

struct DTypeInfo {
  std::string_view name;
  std::size_t size;
};

constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {"bool", 1},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"uint8", 1},
    {"uint16", 2},
    {"uint32", 4},
    {"uint64", 8},
    {"float8_e4m3fn", 1},
    {"float8_e4m3fnuz", 1},
    {"float8_e5m2", 1},
    {"float8_e5m2fnuz", 1},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"complex64", 8},
    {"complex128", 16},
    {"opaque", 0},
});
static_assert(kDTypes.size() == static_cast<std::size_t>(DType::opaque) + 1);

constexpr auto kOps = std::to_array<std::string_view>(
    {"sum", "avg", "prod", "min", "max", "and", "or", "xor", "premul_sum"});
static_assert(kOps.size() == static_cast<std::size_t>(Op::premul_sum) + 1);

constexpr auto kWires = std::to_array<std::string_view>({"none", "e4m3", "e5m2", "hif8", "int8"});
static_assert(kWires.size() == static_cast<std::size_t>(kLastWire) + 1);

}  // namespace

std::size_t item_size(DType dtype) { return kDTypes.at(static_cast<std::size_t>(dtype)).size; }

std::string_view name_of(DType dtype) { return kDTypes.at(static_cast<std::size_t>(dtype)).name; }

std::string_view name_of(Op op) { return kOps.at(static_cast<std::size_t>(op)); }

std::string_view name_of(Wire wire) { return kWires.at(static_cast<std::size_t>(wire)); }

std::string ItemType::text() const {
  if (dtype != DType::opaque) return std::string(name_of(dtype));
  return concat("opaque ", size, "-byte items", label == 0 ? "" : concat(" of type #", label));
}

DType dtype_named(std::string_view name) {
  for (std::size_t index = 0; index < kDTypes.size(); ++index) {
    if (kDTypes[index].name == name) return static_cast<DType>(index);
  }
  return DType::opaque;
}

Op op_named(std::string_view name) {
  const auto* found = std::find(kOps.begin(), kOps.end(), name);
  if (found == kOps.end()) {
    throw std::invalid_argument(concat("unknown op '", name, "'; choose from ", join(kOps)));
  }
  return static_cast<Op>(found - kOps.begin());
}

Wire wire_named(std::string_view name) {
  const auto* found = std::find(kWires.begin() + 1, kWires.end(), name);
  if (found == kWires.end()) {
    throw std::invalid_argument(concat("unknown 8-bit format '", name, "'; choose from ",
                                       join(std::span(kWires).subspan(1))));
  }
  return static_cast<Wire>(found - kWires.begin());
}

}  // namespace closeranks::internal
