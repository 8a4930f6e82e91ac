#include "runtime/recording/call_log.hpp"

#include "base/text.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal {
namespace {

constexpr std::size_t kCallsQuoted = 3;

template <class Kind>
std::exception_ptr with_ending(const Kind& error, const std::string& ending) {
  return std::make_exception_ptr(Kind(error.what() + ending, error.members()));
}

}  // namespace

std::uint64_t CallLog::oldest_kept() const {
  const std::uint64_t calls = calls_.load(kRelaxed);
  return calls - std::min<std::uint64_t>(calls, kKept);
}

std::vector<CallRecord> CallLog::last_calls() const {
  std::vector<CallRecord> records;
  for (std::uint64_t position = oldest_kept(); position < calls_.load(kRelaxed); ++position) {
    records.push_back(ring_[position % kKept]);
  }
  return records;
}

void CallLog::add_to(Stats& stats) const {
  stats.calls += calls_.load(kRelaxed);
  stats.bytes += bytes_.load(kRelaxed);
  stats.waited += Clock::duration(waited_.load(kRelaxed));
}

void CallLog::trace_beginning(const Entry& entry) {
  using Kind = TraceEvent::Kind;
  feed_->write({entry.background ? Kind::background_call : Kind::blocking_call,
                TraceEvent::span_at(&entry), group_, entry.record});
}

void CallLog::end_in_full(const Entry& entry, int source, std::exception_ptr& error) {
  if (entry.record.internal()) return;
  CallRecord record = entry.record;
  record.failed = static_cast<bool>(error);
  if (source != any_source) record.peer = source;
  if (entry.position >= oldest_kept()) ring_[entry.position % kKept] = record;

  TraceEvent event{TraceEvent::Kind::end, TraceEvent::span_at(&entry), group_, record};
  std::string account;
  try {
    if (error) std::rethrow_exception(error);
  } catch (const Mismatch& mismatch) {
    account = std::string("Mismatch: ") + mismatch.what();
    event.kind = TraceEvent::Kind::harmless_end;
    // The Mismatch of a send and a recv names both calls already.
    if (record.kind == CallRecord::Kind::collective) error = with_ending(mismatch, quote(entry));
  } catch (const Timeout& timeout) {
    account = std::string("Timeout: ") + timeout.what();
    error = with_ending(timeout, quote(entry));
  } catch (const RankFailure& failure) {
    account = std::string("RankFailure: ") + failure.what();
    error = with_ending(failure, quote(entry));
  } catch (const Evicted& eviction) {
    account = std::string("Evicted: ") + eviction.what();
  } catch (const std::exception& other) {
    account = std::string("Error: ") + other.what();
  }
  if (feed_ != nullptr) feed_->write(event, std::as_bytes(std::span(account)));
}

// For a collective, all ranks get the same words.
std::string CallLog::quote(const Entry& entry) const {
  const bool collective = entry.record.kind == CallRecord::Kind::collective;
  std::vector<std::string> earlier;
  std::uint64_t quoted_turn = entry.record.number;
  for (std::uint64_t position = entry.position;
       position > oldest_kept() && earlier.size() < kCallsQuoted; --position) {
    const CallRecord& record = ring_[(position - 1) % kKept];
    if (collective && std::exchange(quoted_turn, record.number) == record.number) continue;
    earlier.insert(earlier.begin(), record.common_text());
  }
  return concat("; this was ",
                collective ? concat("collective #", entry.record.number) : entry.record.text(),
                earlier.empty() ? "" : ", after " + join(earlier));
}

}  // namespace closeranks::internal
