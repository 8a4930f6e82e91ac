#include "xla/plan.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <mutex>
#include <stdexcept>

#include "closeranks/errors.hpp"

namespace closeranks::python {
namespace {

class PlanReader {
 public:
  explicit PlanReader(std::span<const std::int64_t> words) : words_(words) {}

  template <class Value>
  void operator()(Value& value) {
    value = static_cast<Value>(take());
  }
  void operator()(double& value) { value = std::bit_cast<double>(take()); }
  void operator()(Seconds& value) { value = Seconds(std::bit_cast<double>(take())); }
  template <class Value>
  void operator()(std::vector<Value>& list) {
    for (std::int64_t left = take(); left > 0; --left) (*this)(list.emplace_back());
  }
  template <class Value>
  void operator()(std::optional<Value>& value) {
    if (take() != 0) (*this)(value.emplace());
  }

 private:
  std::int64_t take() {
    if (next_ == words_.size()) throw Error("this program was compiled by another closeranks");
    return words_[next_++];
  }

  std::span<const std::int64_t> words_;
  std::size_t next_ = 0;
};

struct PlanWriter {
  template <class Value>
  void operator()(const Value& value) {
    words.push_back(static_cast<std::int64_t>(value));
  }
  void operator()(double value) { (*this)(std::bit_cast<std::int64_t>(value)); }
  void operator()(Seconds value) { (*this)(value.count()); }
  template <class Value>
  void operator()(const std::vector<Value>& list) {
    (*this)(list.size());
    for (const Value& value : list) (*this)(value);
  }
  template <class Value>
  void operator()(const std::optional<Value>& value) {
    (*this)(value.has_value());
    if (value) (*this)(*value);
  }

  std::vector<std::int64_t> words;
};

template <class Plan, class Visit>
void visit_plan(Plan& plan, Visit& visit) {
  const auto each = [&](auto&... fields) { (visit(fields), ...); };
  each(plan.communicator, plan.collective, plan.item.dtype, plan.item.label, plan.item.size,
       plan.reduction.op, plan.reduction.factor, plan.wire, plan.dim, plan.root, plan.timeout,
       plan.input_splits, plan.output_splits, plan.elastic_table, plan.context);
}

struct Enrolment {
  // Never destroyed: XLA's threads may run until the process ends.
  static Enrolment& get() {
    static auto& enrolment = *new Enrolment;
    return enrolment;
  }

  std::int64_t number_of(const internal::CommunicatorImpl& impl) const {
    const auto entry = numbers.find(impl.weak_from_this());
    return entry == numbers.end() ? 0 : entry->second;
  }

  std::mutex mutex;
  std::int64_t last_number = 0;
  std::map<std::int64_t, std::weak_ptr<internal::CommunicatorImpl>> impls;
  std::map<std::weak_ptr<const internal::CommunicatorImpl>, std::int64_t, std::owner_less<>>
      numbers;
  std::vector<internal::CommunicatorImpl*> in_calls;
};

}  // namespace

std::vector<std::int64_t> XlaPlan::encode() const {
  PlanWriter writer;
  visit_plan(*this, writer);
  return std::move(writer.words);
}

XlaPlan XlaPlan::decode(std::span<const std::int64_t> words) {
  XlaPlan plan;
  PlanReader reader(words);
  visit_plan(plan, reader);
  return plan;
}

Array XlaPlan::view(void* data, std::span<const std::int64_t> shape) const {
  std::array<Array::Axis, 64> axes;
  if (shape.size() > axes.size()) throw std::invalid_argument("an array may have at most 64 dims");
  auto stride = static_cast<std::int64_t>(item.size);
  for (std::size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) {
    axes[axis] = {shape[axis], stride};
  }
  const Array array(data, item.dtype, {axes.data(), shape.size()}, item.size);
  return item.dtype == DType::opaque ? array.labelled(item.label) : array;
}

internal::Call XlaPlan::call(const Array& input, const Array& output) const {
  const auto side = [&](internal::Form form, const Array& array, const auto& splits) {
    return form == internal::Form::pieces ? Pieces(array, dim, splits) : Pieces(array);
  };
  const internal::Traits& traits = internal::traits_of(collective);
  return {collective,
          side(traits.input, input, input_splits),
          side(traits.output, output, output_splits),
          reduction,
          root,
          timeout,
          wire,
          nullptr,
          {context.data(), context.size()}};
}

std::int64_t XlaCommunicator::enrol(const std::shared_ptr<internal::CommunicatorImpl>& impl) {
  Enrolment& enrolment = Enrolment::get();
  const std::lock_guard lock(enrolment.mutex);
  if (const std::int64_t number = enrolment.number_of(*impl)) return number;
  std::erase_if(enrolment.impls, [](const auto& entry) { return entry.second.expired(); });
  std::erase_if(enrolment.numbers, [](const auto& entry) { return entry.first.expired(); });
  enrolment.impls[++enrolment.last_number] = impl;
  return enrolment.numbers[impl] = enrolment.last_number;
}

std::int64_t XlaCommunicator::number_of(const internal::CommunicatorImpl& impl) {
  Enrolment& enrolment = Enrolment::get();
  const std::lock_guard lock(enrolment.mutex);
  return enrolment.number_of(impl);
}

std::shared_ptr<internal::CommunicatorImpl> XlaCommunicator::find(std::int64_t number) {
  Enrolment& enrolment = Enrolment::get();
  std::shared_ptr<internal::CommunicatorImpl> impl;
  {
    const std::lock_guard lock(enrolment.mutex);
    const auto entry = enrolment.impls.find(number);
    if (entry != enrolment.impls.end()) impl = entry->second.lock();
  }
  return impl && !impl->inherited() && !impl->closed() ? impl : nullptr;
}

void XlaCommunicator::interrupt_all() {
  Enrolment& enrolment = Enrolment::get();
  std::vector<std::shared_ptr<internal::CommunicatorImpl>> impls;
  {
    const std::lock_guard lock(enrolment.mutex);
    for (internal::CommunicatorImpl* impl : enrolment.in_calls)
      impls.push_back(impl->shared_from_this());
  }
  for (const auto& impl : impls) impl->abort("was interrupted");
}

XlaCommunicator::XlaCommunicator(std::shared_ptr<internal::CommunicatorImpl> impl)
    : impl_(std::move(impl)) {
  if (!impl_) {
    throw Error(
        "the communicator is closed or dropped. A jitted function keeps the one that it was traced "
        "with, so pass the communicator as an argument");
  }
  Enrolment& enrolment = Enrolment::get();
  const std::lock_guard lock(enrolment.mutex);
  enrolment.in_calls.push_back(impl_.get());
}

XlaCommunicator::~XlaCommunicator() {
  Enrolment& enrolment = Enrolment::get();
  const std::lock_guard lock(enrolment.mutex);
  enrolment.in_calls.erase(std::ranges::find(enrolment.in_calls, impl_.get()));
}

}  // namespace closeranks::python
