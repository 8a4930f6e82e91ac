#include "membership/control_message.hpp"

#include <algorithm>

namespace closeranks::internal {
namespace {

// Keeps sums of times far from overflowing.
constexpr Clock::duration kLongestSpan = std::chrono::years(101);

void put_flag(Bytes& bytes, bool flag) { put<std::uint8_t>(bytes, flag ? 1 : 0); }

bool get_flag(Reader& reader) { return reader.get<std::uint8_t>() != 0; }

void require(bool condition) {
  if (!condition) throw Error("a peer sent a malformed control message");
}

Clock::duration get_span(Reader& reader) {
  const Clock::duration span(reader.get<Clock::rep>());
  require(span >= Clock::duration::zero() && span <= kLongestSpan);
  return span;
}

}  // namespace

Bytes ControlMessage::encode() const {
  Bytes bytes;
  put(bytes, kind);
  if (kind < Kind::agreement) {
    put(bytes, asked.time_since_epoch().count());
    put(bytes, lease.count());
    return bytes;
  }
  put(bytes, group);
  if (kind != Kind::agreement) return bytes;
  put(bytes, round);
  put_list(bytes, cause);
  put(bytes, body.kind);
  put_list(bytes, body.view);
  put_list(bytes, body.ranks);
  put_flag(bytes, body.may_vote);
  put_flag(bytes, body.report.ready);
  put_flag(bytes, body.report.leaving);
  put(bytes, body.report.prepared);
  put_list(bytes, body.report.excluded);
  if (body.outcome) {
    put_list(bytes, body.outcome->members);
    put(bytes, body.outcome->committed);
  }
  return bytes;
}

ControlMessage ControlMessage::decode(ByteSpan bytes) {
  Reader reader(bytes);
  ControlMessage message{reader.get<Kind>()};
  require(message.kind <= Kind::closed_too);
  if (message.kind < Kind::agreement) {
    message.asked = TimePoint(get_span(reader));
    message.lease = get_span(reader);
    return message;
  }
  message.group = reader.get<GroupId>();
  if (message.kind != Kind::agreement) return message;
  message.round = reader.get<Round>();
  message.cause = as_text(reader.take_list());
  AgreementMessage& body = message.body;
  body.kind = reader.get<AgreementMessage::Kind>();
  body.view = reader.get_list<MemberStatus>();
  body.ranks = reader.get_list<int>();
  body.may_vote = get_flag(reader);
  body.report = {get_flag(reader), get_flag(reader), reader.get<std::uint64_t>(),
                 reader.get_list<int>()};
  if (!reader.empty()) body.outcome = {reader.get_list<int>(), reader.get<std::uint64_t>()};
  require(message.round <= Round::members && body.kind <= AgreementMessage::Kind::departed);
  require(body.outcome || (body.kind != AgreementMessage::Kind::propose &&
                           body.kind != AgreementMessage::Kind::decide));
  require(std::ranges::all_of(body.view,
                              [](MemberStatus each) { return each <= MemberStatus::departed; }));
  return message;
}

bool ControlMessage::fits(int size) const {
  const auto are_ranks = [size](const std::vector<int>& ranks) {
    return std::ranges::all_of(ranks, [size](int rank) { return rank >= 0 && rank < size; });
  };
  const auto are_members = [&](const std::vector<int>& ranks) {
    return are_ranks(ranks) &&
           std::ranges::adjacent_find(ranks, std::greater_equal()) == ranks.end();
  };
  return (!body.has_view() || std::ssize(body.view) == size) && are_ranks(body.ranks) &&
         are_ranks(body.report.excluded) && (!body.outcome || are_members(body.outcome->members));
}

}  // namespace closeranks::internal
