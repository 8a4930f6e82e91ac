#include "rendezvous/join/join_requests.hpp"

#include <algorithm>
#include <mutex>

#include "base/handles.hpp"
#include "rendezvous/join/join_transport.hpp"
#include "rendezvous/join/signing.hpp"

namespace closeranks::internal {
namespace {

template <class End>
using MakeEnd = std::unique_ptr<End> (*)(const JobAddress&);

template <class End>
std::vector<std::shared_ptr<End>> ends_for(const JobAddress& job, MakeEnd<End> on_host,
                                           MakeEnd<End> on_network, MakeEnd<End> in_directory) {
  if (job.place.kind == MeetingPlace::Kind::directory) return {in_directory(job)};
  if (job.place.kind == MeetingPlace::Kind::this_host) return {on_host(job)};
  return {on_host(job), on_network(job)};
}

class JobDoor {
 public:
  std::vector<std::string> take_knocks() {
    const std::scoped_lock lock(mutex_);
    if (porters_.empty()) {
      const JobAddress job = job_address_for_member();
      key_ = job.key;
      porters_ = ends_for<Porter>(job, host_porter, network_porter, directory_porter);
    }
    std::vector<std::string> sealed;
    for (const auto& porter : porters_) porter->collect(sealed);
    std::sort(sealed.begin(), sealed.end());
    sealed.erase(std::unique(sealed.begin(), sealed.end()), sealed.end());

    std::vector<std::string> cards;
    for (const std::string& bytes : sealed) {
      if (auto card = unseal(key_, Errand::knock, bytes)) cards.push_back(std::move(*card));
    }
    return cards;
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    porters_.clear();
  }

 private:
  std::mutex mutex_;
  std::string key_;
  std::vector<std::shared_ptr<Porter>> porters_;
};

}  // namespace

Knock knock_at_job() {
  const JobAddress job = job_address_for_newcomer();
  auto knockers = ends_for<Knocker>(job, host_knocker, network_knocker, directory_knocker);
  return [key = job.key, knockers = std::move(knockers)](const std::string& card) {
    const std::string sealed = seal(key, Errand::knock, card);
    for (const auto& knocker : knockers) knocker->knock(sealed);
  };
}

std::vector<std::string> take_knocks_at_job() { return per_process<JobDoor>().take_knocks(); }

void close_door() { per_process<JobDoor>().close(); }

}  // namespace closeranks::internal
