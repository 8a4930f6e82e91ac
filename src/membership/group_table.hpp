#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "membership/membership_protocol.hpp"

namespace closeranks::internal {

/// Joins a process's communicators to its MembershipProtocol. A new epoch opens as soon as the
/// members agree on it, so the others never wait for a program that has stopped calling shrink().
class GroupTable {
 public:
  /// A communicator in one epoch.
  class Client {
   public:
    virtual void take_news(const RecoveryState& recovery) = 0;
    /// Stops the communicator's collectives and says how many are prepared. Gives nothing if that
    /// would block.
    virtual std::optional<std::uint64_t> try_seal() = 0;

   protected:
    ~Client() = default;
  };

  explicit GroupTable(MembershipProtocol& protocol) : protocol_(protocol) {}

  /// The client is told what has happened in the group so far.
  void open(GroupId group, const Participants& participants, bool elastic,
            const std::weak_ptr<Client>& client);
  /// Also closes the next epoch, if no client has claimed it. Returns the groups that it closed.
  std::vector<GroupId> close(GroupId group);

  /// Before each MembershipProtocol::advance().
  void seal_all();
  /// Whether a client has yet to seal.
  bool sealing() const { return !to_seal_.empty(); }
  /// For each piece of news from MembershipProtocol::advance().
  void take_news(GroupId group, const RecoveryState& recovery);

  /// Nothing if the group has never had a client, and null if the client has gone.
  std::optional<std::shared_ptr<Client>> client_of(GroupId group) const;
  const Participants& participants_of(GroupId group) const {
    return groups_.at(group).participants;
  }

 private:
  struct Entry {
    Participants participants;
    bool elastic;
    std::optional<std::weak_ptr<Client>> client;
    RecoveryState recovery;
  };

  Entry& add(GroupId group, const Participants& participants, bool elastic);

  MembershipProtocol& protocol_;
  std::map<GroupId, Entry> groups_;
  std::set<GroupId> to_seal_;
};

}  // namespace closeranks::internal
