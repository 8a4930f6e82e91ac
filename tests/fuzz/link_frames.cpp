// Two links joined by pipes. A script uses their channels, cuts the bytes into pieces, breaks
// the connection, and forges frames. Until it forges one, all must arrive intact. Memory is freed
// the moment that its channel is done with it, so that the sanitizer sees any later use.

#include <list>
#include <optional>
#include <random>

#include "fuzzing.hpp"
#include "pipes.hpp"
#include "transport/net/channel.hpp"

namespace closeranks::internal {
namespace {

// Zeroed, and straight from the allocator that the sanitizer watches.
using Memory = std::vector<std::byte>;

constexpr int kChannels = 3;
constexpr std::size_t kMostBulk = 2 << 20;
constexpr std::size_t kLargeRegion = 1 << 12;

GroupId group_of(int channel) { return {7, static_cast<std::uint64_t>(channel / 2)}; }
TrafficClass lane_of(int channel) { return static_cast<TrafficClass>(channel % 2); }

/// What every channel carries.
ByteSpan pattern(std::size_t position, std::size_t count) {
  static const Bytes bytes = [] {
    Bytes all(kMostBulk);
    std::ranges::generate(all, [next = std::minstd_rand()]() mutable { return std::byte(next()); });
    return all;
  }();
  return ByteSpan(bytes).subspan(position, count);
}

/// A region in an allocation of its own. If strided, it has gaps that must stay zero.
struct Buffer {
  Buffer(std::size_t position, std::size_t bytes, std::size_t run, std::size_t gap)
      : position(position), memory(bytes / run * (run + gap)) {
    const Array::Axis axis{static_cast<std::int64_t>(bytes / run),
                           static_cast<std::int64_t>(run + gap)};
    array = Array(static_cast<void*>(memory.data()), DType::opaque, {&axis, 1}, run);
    region = Region(array);
  }

  std::size_t end() const { return position + region.bytes(); }

  void check(bool intact) const {
    Bytes packed(region.bytes());
    region.read(0, packed.size(), packed.data());
    require(!intact || as_text(packed) == as_text(pattern(position, packed.size())));
    region.write(0, packed.size(), Memory(packed.size()).data());
    require(memory == Memory(memory.size()));
  }

  std::size_t position;
  Memory memory;
  Array array;
  Region region;
};

struct User {
  std::optional<Channel> channel;
  std::list<Buffer> sending;
  std::list<Buffer> receiving;
  std::size_t queued = 0;
  std::size_t expected = 0;
  std::list<Bytes> messages_due;
  bool abandoned = false;
};

struct Side {
  Side(Pipe& incoming, Pipe& outgoing) {
    link->attach(std::make_unique<PipeStream>(incoming, outgoing));
    for (int index = 0; index < kChannels; ++index) {
      users[index].channel.emplace(link, group_of(index), lane_of(index));
    }
  }

  Doorbell doorbell;
  Mailbox mailbox;
  Groups groups;
  LinkServices services{doorbell, mailbox, groups, -1, [](std::uint64_t /*process*/) {}};
  std::shared_ptr<Link> link = std::make_shared<Link>(services, 1);
  std::array<User, kChannels> users;
};

class LinkPair {
 public:
  explicit LinkPair(Script& script) : script_(script) {}

  void act() {
    const int choice = script_.get();
    const int side = choice % 2;
    const int index = choice / 2 % kChannels;
    User& user = sides_[side].users[index];
    switch (script_.below(12)) {
      case 0:
        return add_buffer(user, true);
      case 1:
        return add_buffer(user, false);
      case 2:
        return send_message(user, sides_[1 - side].users[index]);
      case 3:
        pipes_[side].piece = script_.size();
        return;
      case 4:
        return abandon(user);
      case 5:
        return forge(pipes_[side], index);
      case 6:
        return retire(sides_[side], group_of(index));
      case 7:
        return reconnect();
      default:
        poll(user);
    }
  }

  /// However one channel was abandoned, the others must get all that is due.
  void settle() {
    for (Pipe& pipe : pipes_) pipe.piece = SIZE_MAX;
    for (std::size_t before = SIZE_MAX; std::exchange(before, moved()) != moved();) {
      for (Side& side : sides_) {
        for (User& user : side.users) poll(user);
      }
    }
    for (int side = 0; !forged_ && side < 2; ++side) {
      require(sides_[side].link->state() == Link::State::open);
      for (int index = 0; index < kChannels; ++index) {
        const User& user = sides_[side].users[index];
        const User& sender = sides_[1 - side].users[index];
        if (user.abandoned || sender.abandoned) continue;
        require(user.channel->status().received == std::min(user.expected, sender.queued));
        require(user.messages_due.empty());
        if (user.expected >= sender.queued) require(sender.channel->status().sent_all);
      }
    }
  }

 private:
  std::size_t moved() const {
    return pipes_[0].bytes.size() + pipes_[0].consumed + pipes_[1].bytes.size() +
           pipes_[1].consumed;
  }

  /// Each side may still read some of what was on its way.
  void reconnect() {
    for (Pipe& pipe : pipes_) {
      pipe.bytes.resize(pipe.consumed + std::min(pipe.waiting(), script_.size()));
      pipe.closed = true;
      pipe.piece = SIZE_MAX;
    }
    for (Side& side : sides_) {
      while (side.link->connection() != ConnectionState::down) side.link->pump();
    }
    for (Pipe& pipe : pipes_) pipe = {};
    for (int side = 0; side < 2; ++side) {
      sides_[side].link->attach(std::make_unique<PipeStream>(pipes_[side], pipes_[1 - side]));
    }
  }

  void add_buffer(User& user, bool sends) {
    const std::size_t bytes = script_.size();
    const std::size_t run = (bytes < kLargeRegion ? 1 : 250) + script_.below(12);
    const std::size_t gap = script_.below(3);
    if (user.abandoned || bytes > bulk_left_) return;
    bulk_left_ -= bytes;
    std::size_t& position = sends ? user.queued : user.expected;
    Buffer& buffer =
        (sends ? user.sending : user.receiving).emplace_back(position, bytes, run, gap);
    const Region& region = buffer.region;
    if (sends) region.write(0, region.bytes(), pattern(position, region.bytes()).data());
    position = sends ? user.channel->send(region) : user.channel->expect(region);
    require(position == buffer.end());
  }

  void send_message(User& user, User& recipient) {
    const ByteSpan text = pattern(script_.get(), script_.size() % (64 << 10));
    if (user.abandoned) return;
    user.channel->send_message(recipient.messages_due.emplace_back(text.begin(), text.end()));
  }

  void poll(User& user) const {
    user.channel->poll();
    const Channel::Status status = user.channel->status();
    require(status.sent <= user.queued && status.received <= user.expected);
    user.sending.remove_if([&](const Buffer& buffer) { return buffer.end() <= status.sent; });
    while (!user.receiving.empty() && user.receiving.front().end() <= status.received) {
      user.receiving.front().check(!forged_);
      user.receiving.pop_front();
    }
    while (const auto message = user.channel->take_message()) {
      if (forged_) continue;
      require(!user.messages_due.empty() && *message == user.messages_due.front());
      user.messages_due.pop_front();
    }
  }

  static void abandon(User& user) {
    user.channel->abandon();
    user.abandoned = true;
    for (const Buffer& buffer : user.receiving) buffer.check(false);
    user.sending.clear();
    user.receiving.clear();
  }

  static void retire(Side& side, GroupId group) {
    for (int index = 0; index < kChannels; ++index) {
      if (group_of(index).epoch == group.epoch) abandon(side.users[index]);
    }
    side.groups.retire(group);
    side.link->forget(group);
  }

  void forge(Pipe& pipe, int index) {
    forged_ = true;
    if (script_.flip()) return append(pipe.bytes, script_.take(script_.get()));
    const FrameHeader header{static_cast<FrameHeader::Kind>(script_.below(5)),
                             lane_of(index),
                             0,
                             group_of(index),
                             script_.get<std::uint64_t>(),
                             script_.size()};
    pipe.forge_frame(header, pattern(0, script_.size()));
  }

  Script& script_;
  std::array<Pipe, 2> pipes_;
  std::array<Side, 2> sides_{Side(pipes_[0], pipes_[1]), Side(pipes_[1], pipes_[0])};
  std::size_t bulk_left_ = kMostBulk;
  bool forged_ = false;
};

}  // namespace

void fuzz_frames(Script& script) {
  constexpr int kMostActs = 200;
  LinkPair pair(script);
  for (int act = 0; act < kMostActs && !script.over(); ++act) pair.act();
  pair.settle();
}

}  // namespace closeranks::internal
