#include "xla/plan.hpp"

#include <bit>

namespace closeranks::python {

std::vector<std::int64_t> XlaPlan::encode() const {
  internal::Bytes bytes;
  const auto put = [&](const auto&... values) { (internal::put(bytes, values), ...); };
  const auto put_lists = [&](const auto&... lists) { (internal::put_list(bytes, lists), ...); };
  put(communicator, collective, item.dtype, item.label, item.size, reduction.op,
      std::bit_cast<std::uint64_t>(reduction.factor), wire, dim, root, timeout.has_value(),
      std::bit_cast<std::uint64_t>(timeout.value_or(Seconds(0))), elastic_table.has_value());
  put_lists(input_splits, output_splits, elastic_table.value_or(std::vector<int>()), purpose);
  std::vector<std::int64_t> words(bytes.size() / sizeof(std::int64_t) + 1);
  std::memcpy(words.data(), bytes.data(), bytes.size());
  return words;
}

XlaPlan XlaPlan::decode(std::span<const std::int64_t> words) try {
  internal::Reader reader(std::as_bytes(words));
  const auto get = [&]<class... Values>(Values&... values) {
    ((values = reader.get<Values>()), ...);
  };
  XlaPlan plan;
  bool has_timeout = false;
  double seconds = 0;
  bool has_table = false;
  get(plan.communicator, plan.collective, plan.item.dtype, plan.item.label, plan.item.size,
      plan.reduction.op, plan.reduction.factor, plan.wire, plan.dim, plan.root, has_timeout,
      seconds, has_table);
  if (has_timeout) plan.timeout = Seconds(seconds);
  plan.input_splits = reader.get_list<std::int64_t>();
  plan.output_splits = reader.get_list<std::int64_t>();
  if (auto table = reader.get_list<int>(); has_table) plan.elastic_table = std::move(table);
  plan.purpose = internal::as_text(reader.take_list());
  return plan;
} catch (const Error&) {
  throw Error("this program was compiled by another closeranks");
}

internal::Call XlaPlan::call(const Array& input, const Array& output) const {
  const auto operand = [&](internal::Form form, const Array& array, const auto& splits) {
    return form == internal::Form::pieces ? Pieces(array, dim, splits) : Pieces(array);
  };
  const internal::Traits& traits = internal::traits_of(collective);
  return {collective,
          operand(traits.input, input, input_splits),
          operand(traits.output, output, output_splits),
          reduction,
          root,
          timeout,
          wire,
          nullptr,
          purpose};
}

}  // namespace closeranks::python
