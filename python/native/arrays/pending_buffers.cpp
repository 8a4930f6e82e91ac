#include "arrays/pending_buffers.hpp"

#include <atomic>
#include <bit>
#include <map>

#include "api/internal.hpp"
#include "support/gil.hpp"

namespace closeranks::python {
namespace {

/// Writes are sorted by the magnitude of their length first, which bounds how far before an
/// address a write can start and still cover it.
struct PendingWrite {
  auto operator<=>(const PendingWrite&) const = default;  // NOLINT(modernize-use-nullptr)

  int length_bits;
  Bounds bounds{};
  std::uint64_t call = 0;
};

using PendingWrites = std::map<PendingWrite, const Work*>;

// Never destroyed: Python may drop a Work at any time before the process ends.
PendingWrites& pending_writes() {
  static auto& writes = *new PendingWrites;
  return writes;
}

PendingWrites::iterator find_write(Bounds wanted) {
  PendingWrites& writes = pending_writes();
  auto found = writes.begin();
  while (found != writes.end()) {
    const int bits = found->first.length_bits;
    const auto [first, last] = found->first.bounds;
    const std::intptr_t earliest = wanted.first - (std::intptr_t{1} << bits);
    if (first < earliest) {
      found = writes.lower_bound({bits, {earliest, 0}});
    } else if (first >= wanted.second) {
      found = writes.lower_bound({bits + 1});
    } else if (last <= wanted.first) {
      found = writes.lower_bound({bits, {first, last + 1}});
    } else {
      break;
    }
  }
  return found;
}

/// A stack of the records whose Work was dropped and whose call has ended since.
std::atomic<PendingRefs::Record*> ended_records{nullptr};

}  // namespace

class PendingRefs::Record final : public internal::Listener {
 public:
  explicit Record(std::vector<BufferRef> refs) : refs_(std::move(refs)) {}

  ~Record() override {
    for (const BufferRef& ref : refs_) {
      if (writes(ref)) pending_writes().erase(write_of(ref));
    }
  }

  void list_writes() const {
    for (const BufferRef& ref : refs_) {
      if (writes(ref)) pending_writes().emplace(write_of(ref), &work);
    }
  }

  void request_ended() noexcept override {
    next = ended_records.load();
    while (!ended_records.compare_exchange_weak(next, this)) {
    }
  }

  Work work;
  Record* next = nullptr;

 private:
  static bool writes(const BufferRef& ref) { return ref.written.first != ref.written.second; }

  PendingWrite write_of(const BufferRef& ref) const {
    const auto length = static_cast<std::size_t>(ref.written.second - ref.written.first);
    return {static_cast<int>(std::bit_width(length)), ref.written, call_};
  }

  static inline std::uint64_t calls = 0;

  const std::vector<BufferRef> refs_;
  const std::uint64_t call_ = ++calls;
};

PendingRefs::PendingRefs(std::vector<BufferRef> refs) : record_(new Record(std::move(refs))) {
  record_->list_writes();
}

void PendingRefs::lend_to(const Work& work) noexcept {
  if (record_) record_->work = work;
}

void PendingRefs::Drop::operator()(Record* record) const noexcept {
  record->work.done() ? delete record : internal::set_listener(record->work, *record);
}

void release_ended_refs() {
  if (ended_records.load(std::memory_order_relaxed) == nullptr) return;
  for (PendingRefs::Record* record = ended_records.exchange(nullptr); record != nullptr;) {
    delete std::exchange(record, record->next);
  }
}

void await_writers(Bounds bounds) {
  if (bounds.first == bounds.second) return;
  for (auto found = find_write(bounds); found != pending_writes().end();
       found = find_write(bounds)) {
    const Work work = *found->second;
    if (work.done()) {
      pending_writes().erase(found);
    } else {
      without_gil([&] { work.wait(); });
    }
  }
}

}  // namespace closeranks::python
