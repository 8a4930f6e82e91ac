#include "control/control_thread.hpp"

#include <algorithm>

#include "base/service_thread.hpp"
#include "base/settings.hpp"
#include "control/fault_message.hpp"

namespace closeranks::internal {
namespace {

using News = Mailbox::Item::Kind;

enum class Content : std::uint8_t { for_council, parcel, fault };

constexpr std::chrono::microseconds kRetrySealing{200};
constexpr std::chrono::milliseconds kRetrySending{10};
constexpr std::size_t kEndsRemembered = 1024;

Bytes wrap(Content content, ByteSpan bytes) {
  Bytes letter;
  put(letter, content);
  append(letter, bytes);
  return letter;
}

}  // namespace

void Envoy::start() {
  heartbeat_limit_ = read_settings().heartbeat_limit;
  self_ = Endpoint::get().address().process;
  council_.emplace(std::chrono::duration_cast<Clock::duration>(heartbeat_limit_));
  muted_ = false;
}

void Envoy::stop() {
  Mailbox::get().take_all();
  council_.reset();
  cases_.clear();
  to_seal_.clear();
  topics_.clear();
  unsent_.clear();
  ended_.clear();
  order_of_ends_.clear();
  const std::lock_guard lock(mutex_);
  errands_.clear();
  ways_.clear();
  announced_.clear();
}

bool Envoy::has_errands() {
  const std::lock_guard lock(mutex_);
  return !errands_.empty();
}

void Envoy::post(std::function<void()> errand) {
  {
    const std::lock_guard lock(mutex_);
    errands_.push_back(std::move(errand));
  }
  Mailbox::get().doorbell().ring(kCallers);
}

void Envoy::tell_council(std::function<void(Council&)> errand) {
  post([this, errand = std::move(errand)] { errand(*council_); });
}

std::shared_ptr<Contact> Envoy::introduce(ProcessId process, std::shared_ptr<Peer> peer,
                                          std::shared_ptr<Link> link) {
  std::unique_lock lock(mutex_);
  if (const auto known = ways_.find(process); known != ways_.end()) return known->second.contact;
  auto contact = std::make_shared<Contact>(process);
  ways_[process] = {contact, std::move(peer), std::move(link)};
  lock.unlock();
  post([this, process] {
    if (const auto end = ended_.find(process); end != ended_.end()) {
      take_end(process, end->second, Clock::now());
    }
  });
  return contact;
}

std::optional<Envoy::Way> Envoy::way_to(ProcessId process) {
  const std::lock_guard lock(mutex_);
  const auto found = ways_.find(process);
  return found == ways_.end() ? std::nullopt : std::optional(found->second);
}

void Envoy::watch(ProcessId process) {
  tell_council([process](Council& council) { council.detector().watch(process, Clock::now()); });
}

void Envoy::open(const Roster& roster, const std::weak_ptr<Client>& client) {
  Electorate electorate{{}, roster.members, roster.rank};
  std::vector<ProcessId> watched;
  for (int rank = 0; rank < roster.size(); ++rank) {
    const ProcessId process = electorate.processes.emplace_back(roster.contacts[rank]->process);
    const auto& link = roster.links[rank];
    if (rank != roster.rank && (roster.elastic || !link || link->state() != Link::State::unused)) {
      watched.push_back(process);
    }
  }
  post([=, this, group = roster.id, elastic = roster.elastic] {
    Case& opened = open_case(group, electorate, elastic);
    opened.client = client;
    if (const auto living = client.lock()) {
      if (const auto fault = announced(group)) living->take_fault(*fault);
      living->take_news(opened.proceedings);
    }
    for (const ProcessId process : watched) council_->detector().watch(process, Clock::now());
  });
}

Envoy::Case& Envoy::open_case(GroupId group, const Electorate& electorate, bool elastic) {
  const auto [entry, added] = cases_.try_emplace(group, Case{electorate, elastic});
  if (added) council_->open(group, electorate, elastic);
  return entry->second;
}

void Envoy::close(GroupId group) {
  post([this, group] {
    close_case(group);
    const auto next = cases_.find(group.next());
    if (next != cases_.end() && !next->second.client) close_case(group.next());
  });
}

void Envoy::close_case(GroupId group) {
  council_->close(group);
  cases_.erase(group);
  to_seal_.erase(group);
  topics_.erase(group);
  Endpoint::get().refuse_segment(group);
  const std::lock_guard lock(mutex_);
  announced_.erase(group);
}

void Envoy::subscribe(GroupId topic, std::weak_ptr<Addressee> addressee) {
  post([this, topic, addressee = std::move(addressee)] {
    topics_[topic].subscribed = true;
    topics_[topic].addressee = addressee;
    deliver(topics_[topic]);
  });
}

void Envoy::send(std::vector<ProcessId> receivers, GroupId topic, ByteSpan parcel) {
  Bytes letter = wrap(Content::parcel, std::as_bytes(std::span(&topic, 1)));
  append(letter, parcel);
  post_letter(std::move(receivers), std::move(letter));
}

void Envoy::announce(const Roster& roster, const Fault& fault) {
  Bytes letter = wrap(Content::fault, std::as_bytes(std::span(&roster.id, 1)));
  append(letter, encode_fault(fault));
  post_letter(roster.processes(), std::move(letter));
}

std::optional<Fault> Envoy::announced(GroupId group) {
  const std::lock_guard lock(mutex_);
  const auto found = announced_.find(group);
  return found == announced_.end() ? std::nullopt : std::optional(found->second);
}

void Envoy::take_announcement(GroupId group, const Fault& fault) {
  if (const auto open = cases_.find(group); open != cases_.end() && open->second.client) {
    if (const auto client = open->second.client->lock()) client->take_fault(fault);
  } else if (!council_->has_closed(group)) {
    const std::lock_guard lock(mutex_);
    announced_.emplace(group, fault);
    Endpoint::get().doorbell().ring(kCallers);
  }
}

void Envoy::post_letter(std::vector<ProcessId> receivers, Bytes letter) {
  post([this, receivers = std::move(receivers), letter = std::move(letter)] {
    for (const ProcessId process : receivers) {
      if (process != self_) unsent_[process].push_back(letter);
    }
  });
}

void Envoy::run(const std::function<bool(bool)>& may_end) {
  Doorbell& doorbell = Mailbox::get().doorbell();
  while (true) {
    const std::uint32_t ticket = doorbell.ticket();
    TimePoint next = Clock::now() + kRetrySending;
    try {
      next = run_once();
    } catch (const std::exception& error) {
      // The protocol survives a process that falls silent, but not one that loses some letters.
      if (!std::exchange(muted_, true)) print_thread_failure("cr-envoy", error);
    }
    if (may_end(!council_->idle())) return;
    if (next > Clock::now()) doorbell.sleep(ticket, kCallers, next);
  }
}

TimePoint Envoy::run_once() {
  std::unique_lock lock(mutex_);
  const auto errands = std::exchange(errands_, {});
  lock.unlock();
  for (const auto& errand : errands) errand();
  const std::vector<Mailbox::Item> items = Mailbox::get().take_all();
  const TimePoint now = Clock::now();
  for (const Mailbox::Item& item : items) take(item, now);

  seal_all();
  const Council::Progress progress = council_->advance(now);
  for (const auto& [process, letter] : progress.mail) {
    unsent_[process].push_back(wrap(Content::for_council, letter));
  }
  if (muted_) unsent_.clear();
  // The letters go first, since the program may exit on the news.
  const bool all_sent = flush();
  pass_on(progress);
  if (!progress.news.empty()) return now;
  return std::min({progress.next, to_seal_.empty() ? kNever : now + kRetrySealing,
                   all_sent ? kNever : now + kRetrySending});
}

void Envoy::take(const Mailbox::Item& item, TimePoint now) {
  if (item.kind == News::linked) return council_->detector().watch(item.process, now);
  if (item.kind != News::letter) return take_end(item.process, item.kind, now);
  try {
    take_letter(item.process, item.letter, now);
  } catch (const Error&) {
    take_end(item.process, News::lost_touch, now);
  }
}

void Envoy::take_letter(ProcessId sender, ByteSpan letter, TimePoint now) {
  Reader reader(letter);
  const auto content = reader.get<Content>();
  if (content == Content::fault) {
    const auto group = reader.get<GroupId>();
    return take_announcement(group, decode_fault(reader.rest()));
  }
  if (content == Content::parcel) {
    const auto name = reader.get<GroupId>();
    if (council_->has_closed(name)) return;
    Topic& topic = topics_[name];
    append(topic.waiting.emplace_back(sender, Bytes()).second, reader.rest());
    return deliver(topic);
  }
  council_->receive(sender, reader.rest(), now);
  const auto way = way_to(sender);
  if (!way) return;
  way->contact->heard_at = now;
  if (council_->detector().has_answered(sender) && !way->contact->has_answered.exchange(true)) {
    Endpoint::get().doorbell().ring(kCallers);
  }
}

void Envoy::take_end(ProcessId process, News kind, TimePoint now) {
  Detector& detector = council_->detector();
  kind == News::died ? detector.learn_of_death(process, now) : detector.lose_touch(process);
  if (ended_.emplace(process, kind).second) order_of_ends_.push_back(process);
  if (order_of_ends_.size() > kEndsRemembered) {
    council_->forget(order_of_ends_.front());
    ended_.erase(order_of_ends_.front());
    order_of_ends_.pop_front();
  }
  const std::lock_guard lock(mutex_);
  ways_.erase(process);
}

void Envoy::deliver(Topic& topic) {
  if (!topic.subscribed) return;
  const auto addressee = topic.addressee.lock();
  for (const auto& [sender, parcel] : std::exchange(topic.waiting, {})) {
    try {
      if (addressee) addressee->take_parcel(sender, parcel);
    } catch (const Error&) {
      take_end(sender, News::lost_touch, Clock::now());
    }
  }
}

void Envoy::pass_on(const Council::Progress& progress) {
  for (const ProcessId process : progress.silence_changed) {
    if (const auto way = way_to(process))
      way->contact->silent = council_->detector().silent(process);
  }
  for (const ProcessId process : progress.unneeded) {
    if (const auto way = way_to(process)) way->contact->has_answered = false;
  }
  for (const auto& [group, proceedings] : progress.news) take_news(group, proceedings);
  if (!progress.news.empty() || !progress.silence_changed.empty()) {
    Endpoint::get().doorbell().ring(kAllSleepers);
  }
}

void Envoy::take_news(GroupId group, const Proceedings& proceedings) {
  Case& current = cases_.at(group);
  const Electorate& electorate = current.electorate;
  if (proceedings.convened && !current.proceedings.convened) to_seal_.insert(group);
  current.proceedings = proceedings;
  for (const ProcessId process : electorate.processes) {
    const auto way = way_to(process);
    // Another rank may have told of a death that no link of this one will show.
    if (way && council_->detector().dead(process)) way->contact->silent = true;
    if (way && way->peer && way->peer->dead()) take_end(process, News::died, Clock::now());
  }
  if (proceedings.successor && !proceedings.evicted) {
    Electorate next{};
    for (const int rank : proceedings.successor->members) {
      if (rank == electorate.rank) next.rank = next.size();
      next.processes.push_back(electorate.processes[rank]);
      next.ids.push_back(electorate.ids[rank]);
    }
    open_case(group.next(), next, current.elastic);
  }
  if (const auto client = current.client ? current.client->lock() : nullptr) {
    client->take_news(proceedings);
  }
}

void Envoy::seal_all() {
  std::erase_if(to_seal_, [this](GroupId group) {
    const auto& known = cases_.at(group).client;
    const auto client = known ? known->lock() : nullptr;
    // A client that has gone is about to close the group.
    if (known && !client) return true;
    const std::optional<std::uint64_t> prepared = client ? client->try_seal() : 0;
    if (prepared) council_->seal(group, prepared);
    return prepared.has_value();
  });
}

/// False if a peer had no room. Letters to a process that is not yet introduced just wait.
bool Envoy::flush() {
  bool all = true;
  for (auto entry = unsent_.begin(); entry != unsent_.end();) {
    auto& [process, letters] = *entry;
    const auto way = way_to(process);
    for (; way && !letters.empty(); letters.pop_front()) {
      Bytes& letter = letters.front();
      if (!way->peer) {
        way->link->send_letter(std::move(letter));
        continue;
      }
      const ByteSpan rest = Endpoint::send_letter(*way->peer, letter);
      if (rest.empty()) continue;
      letter.erase(letter.begin(), letter.end() - std::ssize(rest));
      all = false;
      break;
    }
    entry = letters.empty() || ended_.contains(process) ? unsent_.erase(entry) : std::next(entry);
  }
  return all;
}

}  // namespace closeranks::internal
