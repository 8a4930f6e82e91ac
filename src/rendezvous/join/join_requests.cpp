#include "rendezvous/join/join_requests.hpp"

#include <algorithm>
#include <mutex>

#include "base/crypto/aead.hpp"
#include "base/handles.hpp"
#include "base/settings.hpp"
#include "rendezvous/join/join_transport.hpp"
#include "rendezvous/join/signing.hpp"

namespace closeranks::internal {
namespace {

constexpr const char* kRequestContext = "join request";

template <class End>
using MakeEnd = std::unique_ptr<End> (*)(const JobAddress&);

template <class End>
std::vector<std::shared_ptr<End>> ends_for(const JobAddress& job, MakeEnd<End> on_host,
                                           MakeEnd<End> on_network, MakeEnd<End> in_directory) {
  if (job.place.kind == RendezvousAddress::Kind::directory) return {in_directory(job)};
  if (job.place.kind == RendezvousAddress::Kind::this_host) return {on_host(job)};
  return {on_host(job), on_network(job)};
}

class JoinListener {
 public:
  std::vector<std::string> take_requests() {
    const std::scoped_lock lock(mutex_);
    if (servers_.empty()) {
      const JobAddress job = job_address_for_member();
      key_ = job.key;
      encrypt_ = read_settings().encrypt;
      servers_ =
          ends_for<JoinServer>(job, unix_join_server, udp_join_server, directory_join_server);
    }
    std::vector<std::string> signed_bytes;
    for (const auto& server : servers_) server->collect(signed_bytes);
    std::sort(signed_bytes.begin(), signed_bytes.end());
    signed_bytes.erase(std::unique(signed_bytes.begin(), signed_bytes.end()), signed_bytes.end());

    std::vector<std::string> infos;
    for (const std::string& bytes : signed_bytes) {
      auto info = verify(key_, JoinMessage::request, bytes);
      if (info && encrypt_) info = decrypt_message(key_, kRequestContext, *info);
      if (info) infos.push_back(std::move(*info));
    }
    return infos;
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    servers_.clear();
  }

 private:
  std::mutex mutex_;
  std::string key_;
  bool encrypt_ = false;
  std::vector<std::shared_ptr<JoinServer>> servers_;
};

}  // namespace

SendJoinRequest join_request_sender() {
  const JobAddress job = job_address_for_newcomer();
  auto clients =
      ends_for<JoinClient>(job, unix_join_client, udp_join_client, directory_join_client);
  return [key = job.key, encrypt = read_settings().encrypt,
          clients = std::move(clients)](const std::string& info) {
    const std::string signed_bytes = sign(
        key, JoinMessage::request, encrypt ? encrypt_message(key, kRequestContext, info) : info);
    for (const auto& client : clients) client->send_request(signed_bytes);
  };
}

std::vector<std::string> take_join_requests() {
  return per_process<JoinListener>().take_requests();
}

void stop_join_listener() { per_process<JoinListener>().close(); }

}  // namespace closeranks::internal
