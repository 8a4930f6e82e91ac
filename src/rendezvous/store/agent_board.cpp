#include "rendezvous/store/agent_board.hpp"

#include <poll.h>

#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "rendezvous/store/store_session.hpp"
#include "rendezvous/store/store_socket.hpp"

namespace closeranks::internal {
namespace {

// A roll call that has run out of time still has its last words to say and to read.
constexpr std::chrono::duration<double> kLeastTimeToAnswer{1};

}  // namespace

AgentBoard::AgentBoard(const Identity& identity, const Waiter& waiter)
    : timeout_(waiter.timeout()),
      deadline_(timeout_),
      prefix_(concat("/closeranks/job/", public_name(identity.job), "/")) {
  socket_ = connect_to_store(identity.place, timeout_, [&](const Fd& socket, const Waiter& limit) {
    reader_ = {};
    return exchange(socket, AgentRequest::greet(), limit) == AgentRequest::kEcho;
  });
}

std::optional<std::string> AgentBoard::exchange(const Fd& socket, const AgentRequest& request,
                                                const Waiter& waiter) {
  if (!send_all(socket, request.bytes, waiter)) return std::nullopt;
  while (true) {
    if (auto reply = reader_.next(request.reply)) return reply;
    if (reader_.broken() || !waiter.await(socket.get(), POLLIN)) return std::nullopt;
    const auto bytes = receive_some(socket);
    if (!bytes) return std::nullopt;
    reader_.feed(*bytes);
  }
}

std::string AgentBoard::ask(const AgentRequest& request) {
  // A request that ends without its reply, by Ctrl-C too, leaves the stream unusable.
  Fd socket = std::move(socket_);
  const Waiter waiter(
      std::max<std::chrono::duration<double>>(deadline_.when() - Clock::now(), kLeastTimeToAnswer));
  if (auto reply = socket ? exchange(socket, request, waiter) : std::nullopt) {
    socket_ = std::move(socket);
    return *reply;
  }
  if (!deadline_.passed()) throw Error("init: the connection to torchrun's store broke");
  throw Timeout(
      concat("init timed out after ", timeout_.count(), " s waiting for torchrun's store"));
}

void AgentBoard::post(const std::string& key, const std::string& value) {
  ask(AgentRequest::set(prefix_ + key, value));
}

void AgentBoard::post_first(const std::string& key, const std::string& value) {
  ask(AgentRequest::set_if_absent(prefix_ + key, value));
}

std::optional<std::string> AgentBoard::read(const std::string& key) {
  std::string value = ask(AgentRequest::peek(prefix_ + key));
  return value == AgentRequest::kAbsent ? std::nullopt : std::optional(std::move(value));
}

void AgentBoard::erase(const std::string& key) { ask(AgentRequest::erase(prefix_ + key)); }

}  // namespace closeranks::internal
