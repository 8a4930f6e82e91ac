#include "lifecycle/status/rank_report.hpp"

namespace closeranks::internal {
namespace {

/// Raised whenever the encoding changes.
constexpr std::uint64_t kReportVersion = 2;

void put_texts(Bytes& bytes, const std::vector<std::string>& texts) {
  put<std::uint64_t>(bytes, texts.size());
  for (const std::string& text : texts) put_list(bytes, text);
}

std::string take_text(Reader& reader) { return std::string(as_text(reader.take_list())); }

std::vector<std::string> take_texts(Reader& reader) {
  std::vector<std::string> texts;
  for (auto left = reader.get<std::uint64_t>(); left > 0; --left) {
    texts.push_back(take_text(reader));
  }
  return texts;
}

}  // namespace

Bytes RankReport::encode() const {
  Bytes bytes;
  put(bytes, kReportVersion);
  put(bytes, id);
  put(bytes, quiet.count());
  put_list(bytes, members);
  put_texts(bytes, faults);
  put<std::uint64_t>(bytes, waits.size());
  for (const Wait& wait : waits) {
    put_list(bytes, wait.what);
    put(bytes, wait.lasted.count());
    put_list(bytes, wait.awaited);
    put<std::uint8_t>(bytes, wait.holds_up ? 1 : 0);
    put(bytes, wait.meeting);
    put<std::uint8_t>(bytes, wait.unattended ? 1 : 0);
  }
  put<std::uint64_t>(bytes, histories.size());
  for (const History& history : histories) {
    put_list(bytes, history.title);
    put_texts(bytes, history.calls);
  }
  return bytes;
}

RankReport RankReport::decode(ByteSpan bytes) {
  Reader reader(bytes);
  if (reader.get<std::uint64_t>() != kReportVersion) throw Error("it is of another version");
  const auto take_duration = [&] { return Clock::duration(reader.get<Clock::rep>()); };
  RankReport report{reader.get<std::int32_t>(), take_duration(), reader.get_list<Member>()};
  report.faults = take_texts(reader);
  for (auto left = reader.get<std::uint64_t>(); left > 0; --left) {
    report.waits.push_back({take_text(reader), take_duration(), reader.get_list<int>(),
                            reader.get<std::uint8_t>() != 0, reader.get<std::uint64_t>(),
                            reader.get<std::uint8_t>() != 0});
  }
  for (auto left = reader.get<std::uint64_t>(); left > 0; --left) {
    report.histories.push_back({take_text(reader), take_texts(reader)});
  }
  return report;
}

}  // namespace closeranks::internal
