#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

#include "api/internal.hpp"
#include "arrays/arrays.hpp"
#include "arrays/dlpack.hpp"
#include "calls/arguments.hpp"
#include "closeranks/errors.hpp"
#include "support/gil.hpp"
#include "support/objects.hpp"

namespace closeranks::python {
namespace {

nb::dlpack::dtype dlpack_dtype_of(DType dtype) {
  using Kind = nb::dlpack::dtype_code;
  Kind kind = Kind::Float;
  if (dtype == DType::bfloat16) kind = Kind::Bfloat;
  if (dtype == DType::uint8) kind = Kind::UInt;
  if (dtype == DType::int8) kind = Kind::Int;
  return {static_cast<std::uint8_t>(kind),
          static_cast<std::uint8_t>(8 * internal::item_size(dtype)), 1};
}

/// As allocate_like, but of another dtype.
NewArray allocate_as(nb::handle model, DType dtype, const std::vector<std::int64_t>& shape) {
  const std::string name(internal::name_of(dtype));
  nb::list extents;
  for (const std::int64_t extent : shape) extents.append(extent);
  if (is_tensor(model)) {
    const nb::object type = loaded_torch().module.attr(name.c_str());
    return {model.attr("new_empty")(extents, nb::arg("dtype") = type)};
  }
  const nb::object numpy = nb::module_::import_("numpy");
  const nb::object library =
      has_attribute(model, "__array_namespace__") ? model.attr("__array_namespace__")() : numpy;
  if (!library.is(numpy)) {
    return {allocate_dlpack(dlpack_dtype_of(dtype), internal::item_size(dtype), shape),
            library.attr("from_dlpack")};
  }
  const auto owner = nb::module_::import_(dtype == DType::bfloat16 ? "ml_dtypes" : "numpy");
  return {numpy.attr("empty")(extents, owner.attr(name.c_str()))};
}

/// An array to return, of the kind that the caller passed.
class CodecOutput {
 public:
  CodecOutput(nb::handle model, DType dtype, const std::vector<std::int64_t>& shape)
      : made_(allocate_as(model, dtype, shape)),
        view_(refs_.borrow(made_.buffer, BufferRefs::Use::fill, "the output")) {}

  const Array& view() const { return view_; }
  nb::object finish() const { return made_.convert ? made_.convert(made_.buffer) : made_.buffer; }

 private:
  BufferRefs refs_;
  NewArray made_;
  Array view_;
};

internal::Quantizer quantizer_named(std::string_view format) {
  return {internal::choose_isa(internal::read_settings().isa), internal::wire_named(format)};
}

DType value_dtype_named(std::string_view name) {
  const DType dtype = internal::dtype_named(name);
  if (!internal::WireCodec::takes(dtype)) {
    throw TypeError(internal::concat("dtype must be float32, bfloat16 or float16, not ", name));
  }
  return dtype;
}

nb::object encode_array(nb::handle x, std::string_view format, bool saturate,
                        std::optional<std::uint64_t> seed) {
  const auto quantizer = quantizer_named(format);
  BufferRefs refs;
  const Array values = refs.borrow(x, BufferRefs::Use::read, "x");
  const CodecOutput codes(x, DType::uint8, shape_of(values));
  without_gil([&] { quantizer.encode(values, codes.view(), saturate, seed); });
  return codes.finish();
}

nb::object decode_array(nb::handle codes, std::string_view format, std::string_view dtype) {
  const auto quantizer = quantizer_named(format);
  BufferRefs refs;
  const Array given = refs.borrow(codes, BufferRefs::Use::read, "codes");
  const CodecOutput values(codes, value_dtype_named(dtype), shape_of(given));
  without_gil([&] { quantizer.decode(given, values.view()); });
  return values.finish();
}

std::optional<internal::Extents> to_block(nb::handle block) {
  if (block.is_none()) return std::nullopt;
  const std::vector<int> sides = to_ints(block, "block");
  if (sides.size() != 2 || std::ranges::min(sides) < 1)
    throw std::invalid_argument("block must be two positive numbers, such as (128, 128)");
  return internal::Extents{static_cast<std::size_t>(sides[0]), static_cast<std::size_t>(sides[1])};
}

nb::tuple quantize_array(nb::handle x, std::string_view format, std::string_view scaling,
                         nb::handle given_target, double assumed_amax,
                         std::optional<std::uint64_t> seed, nb::handle block,
                         std::optional<std::string_view> rounding) {
  const auto quantizer = quantizer_named(format);
  std::optional<float> target;
  if (!given_target.is_none()) target = to_number(given_target, "target", "a real number");
  internal::QuantizeOptions options{
      internal::scaling_named(scaling), target,
      static_cast<float>(std::min<double>(assumed_amax, std::numeric_limits<float>::max())), seed,
      to_block(block)};
  if (rounding) options.rounding = internal::scale_rounding_named(*rounding);
  BufferRefs refs;
  const Array values = refs.borrow(x, BufferRefs::Use::read, "x");
  const CodecOutput codes(x, format == "int8" ? DType::int8 : DType::uint8, shape_of(values));
  const CodecOutput scales(x, options.scaling == Scaling::mx ? DType::uint8 : DType::float32,
                           internal::shape_of_scales(values, options.scaling, options.block));
  const float amax =
      without_gil([&] { return quantizer.quantize(values, options, codes.view(), scales.view()); });
  return nb::make_tuple(codes.finish(), scales.finish(), internal::name_of(values.dtype()),
                        internal::row_length_of(values), internal::column_length_of(values), amax);
}

nb::object dequantize_array(nb::handle codes, nb::handle scales, std::string_view format,
                            std::string_view scaling, std::size_t row_length,
                            std::optional<std::size_t> column_length, nb::handle given_block,
                            std::string_view original_dtype, std::string_view dtype) {
  const auto block = to_block(given_block);
  const auto quantizer = quantizer_named(format);
  BufferRefs refs;
  const Array given_codes = refs.borrow(codes, BufferRefs::Use::read, "codes");
  const Array given_scales = refs.borrow(scales, BufferRefs::Use::read, "scales");
  const CodecOutput values(codes, value_dtype_named(dtype), shape_of(given_codes));
  const internal::Extents matrix{column_length.value_or(internal::column_length_of(given_codes)),
                                 row_length};
  without_gil([&] {
    quantizer.dequantize(given_codes, given_scales, internal::scaling_named(scaling), matrix,
                         value_dtype_named(original_dtype), values.view(), block);
  });
  return values.finish();
}

}  // namespace

void bind_formats(nb::module_& module) {
  using nb::arg;
  module.def("encode", &encode_array, arg("x").none(), arg("format"), arg("saturate"),
             arg("seed").none());
  module.def("decode", &decode_array, arg("codes").none(), arg("format"), arg("dtype"));
  module.def("quantize", &quantize_array, arg("x").none(), arg("format"), arg("scaling"),
             arg("target").none(), arg("assumed_amax"), arg("seed").none(), arg("block").none(),
             arg("scale_rounding").none(),
             "The codes, the scales, and x's dtype, last two extents and largest magnitude.");
  module.def("dequantize", &dequantize_array, arg("codes"), arg("scales"), arg("format"),
             arg("scaling"), arg("row_length"), arg("column_length").none(), arg("block").none(),
             arg("original_dtype"), arg("dtype"));
}

}  // namespace closeranks::python
