#include "runtime/p2p/tag_matcher.hpp"

namespace closeranks::internal {
namespace {

template <class Queues>
auto oldest_in(Queues& queues, std::int64_t tag, int source) {
  const auto found = queues.lower_bound({tag, source});
  return found != queues.end() && found->first == std::pair(tag, source) ? found : queues.end();
}

template <class Iterator>
Iterator older_of(Iterator one, Iterator other, Iterator end) {
  return one == end || (other != end && other->second.first < one->second.first) ? other : one;
}

}  // namespace

void TagMatcher::post(Transfer& receive) {
  posted_.insert({{receive.tag, receive.peer}, {++arrivals_, &receive}});
  ++posted_for_[receive.peer + 1];
  receive.posted = true;
}

Transfer* TagMatcher::take_receive(int source, std::int64_t tag) {
  const auto found =
      older_of(oldest_in(posted_, tag, source), oldest_in(posted_, tag, any_source), posted_.end());
  if (found == posted_.end()) return nullptr;
  Transfer* receive = found->second.second;
  posted_.erase(found);
  --posted_for_[receive->peer + 1];
  receive->posted = false;
  return receive;
}

void TagMatcher::forget_receives() {
  posted_.clear();
  posted_for_.assign(posted_for_.size(), 0);
}

void TagMatcher::keep(int source, const Envelope& envelope, std::span<const std::byte> body) {
  unexpected_.insert(
      {{envelope.tag, source}, {++arrivals_, {source, envelope, {body.begin(), body.end()}}}});
}

std::optional<TagMatcher::Unexpected> TagMatcher::take_message(int source, std::int64_t tag) {
  const auto end = unexpected_.end();
  auto found = oldest_in(unexpected_, tag, source);
  if (source == any_source) {
    for (auto head = unexpected_.lower_bound({tag, 0}); head != end && head->first.first == tag;
         head = unexpected_.upper_bound(head->first)) {
      found = older_of(found, head, end);
    }
  }
  if (found == end) return std::nullopt;
  return std::move(unexpected_.extract(found).mapped().second);
}

}  // namespace closeranks::internal
