#include "parallel/experts/failures.hpp"

#include <algorithm>
#include <cstring>
#include <map>

#include "base/text.hpp"
#include "collectives/multihost/leader_all_gather.hpp"

namespace closeranks::internal {
namespace {

/// What is wrong with the argument; or nothing, for lack of memory.
std::string_view complaint_of(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::invalid_argument& error) {
    return error.what();
  } catch (const std::bad_alloc&) {
    return {};
  }
}

std::exception_ptr common_error(const CollectiveContext& context,
                                std::span<const ByteSpan> by_host) {
  std::map<int, std::string_view> complaints;
  for (const ByteSpan of_host : by_host) {
    for (Reader reader(of_host); !reader.empty();) {
      const int rank = reader.get<int>();
      if (rank < 0 || rank >= context.size()) throw Error("a peer sent a malformed message");
      complaints[rank] = as_text(reader.take_list());
    }
  }
  if (complaints.empty()) return nullptr;
  std::vector<int> ranks;
  std::vector<int> members;
  std::vector<std::string> findings;
  for (const auto& [rank, complaint] : complaints) {
    ranks.push_back(rank);
    members.push_back(context.member(rank));
    if (complaint.empty()) continue;
    findings.push_back(concat("rank ", rank, " passed a bad argument to ",
                              context.call().traits().name, ": ", complaint));
  }
  if (!findings.empty()) return std::make_exception_ptr(Mismatch(join(findings, "; "), members));
  return std::make_exception_ptr(
      Error(out_of_memory_text(context.call().collective, ranks), members));
}

}  // namespace

std::string out_of_memory_text(Collective collective, const std::vector<int>& ranks) {
  return concat(traits_of(collective).name, ": ", name_ranks(ranks),
                " ran out of memory. The communicator still works");
}

Task exchange_failures(CollectiveContext& context, std::exception_ptr& failure) {
  constexpr std::size_t kLongestComplaint = 200;
  const Slots& slots = context.slots();
  const std::string_view complaint =
      failure ? complaint_of(failure).substr(0, kLongestComplaint) : std::string_view();
  if (!complaint.empty()) {
    std::memcpy(slots.outbox(complaint.size()), complaint.data(), complaint.size());
  }
  co_await context.step_with(failure ? 1 : 0, complaint.size());

  Bytes of_host;
  for (int local = 0; local < slots.size(); ++local) {
    if (slots.stamp(local)[0] == 0) continue;
    const std::size_t length = std::min<std::size_t>(slots.stamp(local)[1], kLongestComplaint);
    put(of_host, context.topology().host_ranks()[local]);
    put_list(of_host, ByteSpan(slots.inbox(local, length), length));
  }
  const ByteSpan here(of_host);
  HostBlobs blobs;
  if (context.spans_hosts()) co_await all_gather_by_host(context, here, blobs);
  if (!complaint.empty()) co_return;
  failure = context.spans_hosts() ? common_error(context, blobs.by_host)
                                  : common_error(context, {&here, 1});
}

}  // namespace closeranks::internal
