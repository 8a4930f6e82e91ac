#pragma once

#include <optional>
#include <string>

#include "base/handles.hpp"
#include "base/waiter.hpp"
#include "platform/identity.hpp"
#include "rendezvous/store/agent_protocol.hpp"
#include "rendezvous/store/kv_backend.hpp"

namespace closeranks::internal {

/// The job's corner of the TCPStore that torchrun's agent serves.
class AgentBoard final : public KvBackend {
 public:
  AgentBoard(const Identity& identity, const Waiter& waiter);

  void post(const std::string& key, const std::string& value) override;
  void post_first(const std::string& key, const std::string& value) override;
  std::optional<std::string> read(const std::string& key) override;
  void erase(const std::string& key) override;

 private:
  std::optional<std::string> exchange(const Fd& socket, const AgentRequest& request,
                                      const Waiter& waiter);
  std::string ask(const AgentRequest& request);

  std::chrono::duration<double> timeout_;
  Deadline deadline_;
  std::string prefix_;
  AgentReplyReader reader_;
  Fd socket_;
};

}  // namespace closeranks::internal
