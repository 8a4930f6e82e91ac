#include "membership/control_message.hpp"

#include <algorithm>

namespace closeranks::internal {
namespace {

// Keeps sums of times far from overflowing.
constexpr Clock::duration kLongestSpan = std::chrono::years(101);

void put_flag(Bytes& bytes, bool flag) { put<std::uint8_t>(bytes, flag ? 1 : 0); }

bool get_flag(Reader& reader) { return reader.get<std::uint8_t>() != 0; }

void require(bool condition) {
  if (!condition) throw Error("a peer sent a malformed letter");
}

Clock::duration get_span(Reader& reader) {
  const Clock::duration span(reader.get<Clock::rep>());
  require(span >= Clock::duration::zero() && span <= kLongestSpan);
  return span;
}

}  // namespace

Bytes Letter::encode() const {
  Bytes bytes;
  put(bytes, kind);
  if (kind < Kind::note) {
    put(bytes, asked.time_since_epoch().count());
    put(bytes, lease.count());
    return bytes;
  }
  put(bytes, group);
  if (kind != Kind::note) return bytes;
  put(bytes, round);
  put_list(bytes, cause);
  put(bytes, note.kind);
  put_list(bytes, note.view);
  put_list(bytes, note.ranks);
  put_flag(bytes, note.may_vote);
  put_flag(bytes, note.report.ready);
  put_flag(bytes, note.report.leaving);
  put(bytes, note.report.prepared);
  put_list(bytes, note.report.excluded);
  if (note.outcome) {
    put_list(bytes, note.outcome->members);
    put(bytes, note.outcome->committed);
  }
  return bytes;
}

Letter Letter::decode(ByteSpan bytes) {
  Reader reader(bytes);
  Letter letter{reader.get<Kind>()};
  require(letter.kind <= Kind::closed_too);
  if (letter.kind < Kind::note) {
    letter.asked = TimePoint(get_span(reader));
    letter.lease = get_span(reader);
    return letter;
  }
  letter.group = reader.get<GroupId>();
  if (letter.kind != Kind::note) return letter;
  letter.round = reader.get<Round>();
  letter.cause = as_text(reader.take_list());
  Note& note = letter.note;
  note.kind = reader.get<Note::Kind>();
  note.view = reader.get_list<Standing>();
  note.ranks = reader.get_list<int>();
  note.may_vote = get_flag(reader);
  note.report = {get_flag(reader), get_flag(reader), reader.get<std::uint64_t>(),
                 reader.get_list<int>()};
  if (!reader.empty()) note.outcome = {reader.get_list<int>(), reader.get<std::uint64_t>()};
  require(letter.round <= Round::members && note.kind <= Note::Kind::departed);
  require(note.outcome || (note.kind != Note::Kind::propose && note.kind != Note::Kind::decide));
  require(std::ranges::all_of(note.view, [](Standing each) { return each <= Standing::departed; }));
  return letter;
}

bool Letter::fits(int size) const {
  const auto are_ranks = [size](const std::vector<int>& ranks) {
    return std::ranges::all_of(ranks, [size](int rank) { return rank >= 0 && rank < size; });
  };
  const auto are_members = [&](const std::vector<int>& ranks) {
    return are_ranks(ranks) &&
           std::ranges::adjacent_find(ranks, std::greater_equal()) == ranks.end();
  };
  return (!note.has_view() || std::ssize(note.view) == size) && are_ranks(note.ranks) &&
         are_ranks(note.report.excluded) && (!note.outcome || are_members(note.outcome->members));
}

}  // namespace closeranks::internal
