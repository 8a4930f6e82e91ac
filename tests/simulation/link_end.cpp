#include "link_end.hpp"

#include <sys/epoll.h>

#include <algorithm>

namespace closeranks::internal::simulation {

class LinkEnd::DataStream final : public Stream {
 public:
  explicit DataStream(LinkEnd& end) : end_(end) {}

  // A frame sometimes takes two packets, so that a reset can cut it.
  std::size_t write(std::span<const iovec> parts) override {
    Bytes bytes;
    for (const iovec& part : parts) {
      append(bytes, {static_cast<const std::byte*>(part.iov_base), part.iov_len});
    }
    const std::size_t count = bytes.size();
    if (end_.data_ended_) return count;
    Random& random = end_.stage_.random;
    const auto cut = bytes.begin() + (random.one_in(8) ? random.below(std::ssize(bytes)) : 0);
    if (cut != bytes.begin()) send({bytes.begin(), cut});
    bytes.erase(bytes.begin(), cut);
    send(std::move(bytes));
    return count;
  }

  std::size_t read(std::span<const iovec> parts) override {
    Bytes& unread = end_.unread_;
    std::size_t given = 0;
    for (const iovec& part : parts) {
      const std::size_t count = std::min(part.iov_len, unread.size() - given);
      std::copy_n(unread.data() + given, count, static_cast<std::byte*>(part.iov_base));
      given += count;
    }
    unread.erase(unread.begin(), unread.begin() + static_cast<std::ptrdiff_t>(given));
    return given;
  }

  bool ended() const override { return end_.data_ended_ && end_.unread_.empty(); }
  std::size_t unsent() override { return 0; }
  int descriptor() const override { return -1; }
  std::uint32_t prepare_to_sleep(bool /*wants_room*/) override { return EPOLLIN; }

 private:
  void send(Bytes bytes) {
    end_.network_.send(end_.peer_,
                       {Kind::bytes, end_.self_, end_.data_, Purpose::data, 0, std::move(bytes)},
                       std::max(end_.stage_.now, end_.departure_));
  }

  LinkEnd& end_;
};

LinkEnd::LinkEnd(Stage& stage, Network& network, const LinkServices& services, int self, int peer)
    : stage_(stage),
      network_(network),
      services_(services),
      self_(self),
      peer_(peer),
      connector_(Clock::duration(stage.scenario.processes[self].heartbeat_limit), self < peer),
      link_(services, peer) {}

void LinkEnd::connect_at_once(LinkEnd& one, LinkEnd& other) {
  for (const Purpose purpose : {Purpose::liveness, Purpose::data}) {
    const std::uint64_t connection = one.network_.new_connection();
    for (LinkEnd* end : {&one, &other}) end->adopt(purpose, connection, true, {});
  }
}

void LinkEnd::send(Bytes message, Time departure) {
  departure_ = departure;
  link_.send_control_message(std::move(message));
  at_rest_ &= link_.connection() == ConnectionState::up;
}

void LinkEnd::post(Kind kind, std::uint64_t connection, Purpose purpose, std::uint64_t number) {
  network_.send(peer_, {kind, self_, connection, purpose, number}, stage_.now);
}

void LinkEnd::take(const Packet& packet, TimePoint clock) {
  at_rest_ = false;
  if (packet.connection == data_ && !data_ended_) {
    data_ended_ = packet.kind != Kind::bytes;
    append(unread_, packet.bytes);
  } else if (packet.connection == liveness_) {
    drop_liveness();
    connector_.liveness_ended(packet.kind == Kind::fin);
    drop_attempts();
    dialling_.reset();
  } else if (std::ranges::count(attempts_, packet.connection, &Attempt::connection) != 0) {
    take_answer(packet, clock);
  } else if (packet.kind == Kind::hello) {
    post(Kind::proof, packet.connection, packet.purpose);
  } else if (packet.kind == Kind::number) {
    accept_or_decline(packet, clock);
  } else if (packet.kind != Kind::reset) {
    post(Kind::reset, packet.connection);
  }
}

void LinkEnd::take_answer(const Packet& packet, TimePoint clock) {
  if (packet.kind == Kind::proof) {
    drop_attempts(packet.connection);
    next_attempt_ = clock + connector_.interval();
    return post(Kind::number, packet.connection, packet.purpose,
                connector_.propose(packet.purpose));
  }
  std::erase_if(attempts_,
                [&](const Attempt& each) { return each.connection == packet.connection; });
  if (packet.kind == Kind::taken) adopt(packet.purpose, packet.connection, true, clock);
  if (packet.kind == Kind::declined) connector_.hear_of(packet.purpose, packet.number);
  if (packet.kind == Kind::link_ended) connector_.link_ended_there();
  if (packet.kind == Kind::reset) connector_.turned_away();
}

void LinkEnd::accept_or_decline(const Packet& packet, TimePoint clock) {
  if (link_.state() == Link::State::ended) return post(Kind::link_ended, packet.connection);
  const bool admitted = connector_.admits(packet.purpose, packet.number);
  connector_.hear_of(packet.purpose, packet.number);
  post(admitted ? Kind::taken : Kind::declined, packet.connection, packet.purpose,
       connector_.highest(packet.purpose));
  if (admitted) adopt(packet.purpose, packet.connection, false, clock);
}

void LinkEnd::adopt(Purpose purpose, std::uint64_t connection, bool dialled_here, TimePoint clock) {
  if (dialling_ == purpose) {
    stage_.tally.count(Path::crossed_dials, !dialled_here);
    drop_attempts();
    dialling_.reset();
  }
  connector_.connected(purpose, dialled_here, clock);
  if (purpose == Purpose::liveness) {
    drop_liveness();
    liveness_ = connection;
    return;
  }
  if (link_.state() == Link::State::open) {
    stage_.trace("process ", self_, " resumes its link to process ", peer_);
    stage_.tally.count(Path::link_resumed);
    stage_.tally.count(Path::stalled_connection_replaced, !data_ended_);
    if (!std::exchange(data_ended_, true)) post(Kind::fin, data_, Purpose::data);
    while (link_.connection() != ConnectionState::down) link_.pump();
  }
  data_ = connection;
  data_ended_ = false;
  unread_.clear();
  link_.attach(std::make_unique<DataStream>(*this));
}

void LinkEnd::drop_attempts(std::uint64_t but) {
  std::erase_if(attempts_, [&](const Attempt& attempt) {
    if (attempt.connection != but) post(Kind::reset, attempt.connection);
    return attempt.connection != but;
  });
}

void LinkEnd::drop_liveness() {
  if (liveness_ != 0) post(Kind::reset, std::exchange(liveness_, 0));
}

bool LinkEnd::advance(TimePoint clock) {
  at_rest_ = true;
  if (finished_) return false;
  const TimePoint heard_before = link_.heard_at();
  while (!unread_.empty() && link_.connection() != ConnectionState::down) link_.pump();
  link_.pump();
  link_.service(false);
  const bool held_up = std::ranges::any_of(attempts_, &Attempt::connected);
  const Connector::Plan plan = connector_.advance(clock, link_.connection(), held_up);
  if (plan.end != Connector::End::none) link_.end(plan.end == Connector::End::died);
  if (link_.state() != Link::State::ended) {
    dial(plan, clock);
    return link_.heard_at() != heard_before;
  }
  demand(!link_.died() || network_.dead(peer_), "a live process was taken for dead");
  demand(link_.died() || plan.end != Connector::End::none || network_.cut_for_good(self_, peer_),
         "a link broke the protocol");
  stage_.tally.count(Path::link_given_up, plan.end == Connector::End::unreachable);
  finished_ = true;
  drop_attempts();
  drop_liveness();
  if (data_ != 0 && !std::exchange(data_ended_, true)) post(Kind::fin, data_, Purpose::data);
  using News = Mailbox::Item::Kind;
  services_.mailbox.drop({link_.died() ? News::died : News::lost_touch, link_.process()});
  return false;
}

void LinkEnd::dial(const Connector::Plan& plan, TimePoint clock) {
  constexpr std::size_t kMostAttempts = 4;
  at_rest_ = !plan.dial && link_.connection() == ConnectionState::up;
  if (std::exchange(dialling_, plan.dial) != plan.dial) {
    drop_attempts();
    next_attempt_ = clock;
  }
  if (!plan.dial || clock < next_attempt_) return;
  next_attempt_ = clock + plan.interval;
  if (attempts_.size() == kMostAttempts) {
    auto spent = std::ranges::find(attempts_, false, &Attempt::connected);
    if (spent == attempts_.end()) --spent;
    post(Kind::reset, spent->connection);
    attempts_.erase(spent);
  }
  attempts_.push_back({network_.new_connection(), network_.connects(self_, peer_)});
  post(Kind::hello, attempts_.back().connection, *plan.dial);
}

void LinkEnd::reset(Purpose purpose, bool announced) {
  const std::uint64_t connection = purpose == Purpose::data ? data_ : liveness_;
  if (connection == 0) return;
  network_.lose_suffix(self_, peer_, connection, false);
  if (announced) post(Kind::reset, connection);
  at_rest_ = false;
  stage_.wake(self_, stage_.now);
  if (purpose == Purpose::data) {
    data_ended_ = true;
  } else {
    liveness_ = 0;
    connector_.liveness_ended(false);
  }
}

void LinkEnd::close_liveness() {
  if (liveness_ != 0) post(Kind::fin, liveness_, Purpose::liveness);
}

void LinkEnd::give_up() {
  link_.end();
  at_rest_ = false;
  stage_.wake(self_, stage_.now);
}

void LinkEnd::die(bool loses_messages, bool host_too) {
  if (data_ != 0) network_.lose_suffix(self_, peer_, data_, loses_messages);
  if (host_too) return;
  drop_attempts();
  const Time closed_at = stage_.now + stage_.random.below(stage_.scenario.confirmation + 1);
  if (liveness_ != 0) network_.send(peer_, {Kind::fin, self_, liveness_}, closed_at);
  if (data_ != 0) post(Kind::reset, data_);
}

}  // namespace closeranks::internal::simulation
