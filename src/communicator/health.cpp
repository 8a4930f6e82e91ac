#include "communicator/health.hpp"

#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "platform/launcher_link.hpp"

namespace closeranks::internal {

Health::Health(Segment& segment, const std::vector<int>& members,
               std::chrono::duration<double> timeout)
    : segment_(segment), members_(members), timeout_(timeout) {}

std::exception_ptr Health::error() const {
  const Fault fault = segment_.notices.fault();
  const std::string message = concat(fault.message, "; the communicator is broken");
  switch (fault.kind) {
    case Fault::Kind::lost:
      return std::make_exception_ptr(RankFailure(message, ids_of(fault.ranks)));
    case Fault::Kind::timeout:
      return std::make_exception_ptr(Timeout(message, ids_of(fault.ranks)));
    case Fault::Kind::other:
      break;
  }
  return std::make_exception_ptr(Error(message, ids_of(fault.ranks)));
}

bool Health::gone(int rank) const {
  return segment_.peers[rank]->dead() || segment_.notices.has_left(rank);
}

std::vector<int> Health::all_gone() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(members_); ++rank) {
    if (gone(rank)) ranks.push_back(rank);
  }
  return ranks;
}

void Health::report_gone(const std::vector<int>& ranks, const char* during) {
  tell_launcher_of_loss(ids_of(ranks));
  std::vector<int> died;
  std::vector<int> left;
  for (const int rank : ranks) (segment_.notices.has_left(rank) ? left : died).push_back(rank);
  std::vector<std::string> causes;
  if (!died.empty()) causes.push_back(concat(name(died), " died or exited"));
  if (!left.empty()) causes.push_back(concat(name(left), " closed the communicator"));
  report({Fault::Kind::lost, ranks, concat(during, " failed: ", join(causes, " and "))});
}

void Health::report_timeout(const std::vector<int>& absent, const char* during,
                            std::chrono::duration<double> waited) {
  report({Fault::Kind::timeout, absent,
          concat(during, " timed out after ", waited.count(), " s waiting for ", name(absent))});
}

void Health::report_own(const std::string& what) {
  const std::vector<int> self{segment_.slots.rank()};
  report({Fault::Kind::other, self, concat(name(self), " ", what)});
}

std::string Health::name(const std::vector<int>& ranks) const {
  const std::vector<int> ids = ids_of(ranks);
  if (ids == ranks) return name_ranks(ranks);
  return concat(name_ranks(ranks), " (", name_ranks(ids), " of the job)");
}

std::vector<int> Health::ids_of(std::vector<int> ranks) const {
  for (int& rank : ranks) rank = members_[rank];
  return ranks;
}

void Health::report(const Fault& fault) {
  const std::lock_guard lock(reporting_);
  segment_.notices.post_fault(fault);
}

}  // namespace closeranks::internal
