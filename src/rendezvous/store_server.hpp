#pragma once

#include <list>
#include <string>
#include <thread>
#include <unordered_set>

#include "base/handles.hpp"
#include "base/time.hpp"
#include "rendezvous/entries.hpp"

namespace closeranks::internal {

/// Keeps a log of entries and streams all of it to every client, so that a client still knows who
/// had arrived after the server has gone. A key's first value stands. A client's first entry must
/// have the job's secret as its value.
class StoreServer {
 public:
  StoreServer(Fd listener, std::string secret);
  StoreServer(const StoreServer&) = delete;
  StoreServer& operator=(const StoreServer&) = delete;
  ~StoreServer();

 private:
  struct Client {
    Fd socket;
    TimePoint admit_by;
    EntryReader reader;
    bool admitted = false;
    std::size_t log_sent = 0;
  };

  void serve();
  bool sleep_until_needed();
  bool take_entries(Client& client);
  void send_log(Client& client);

  Fd listener_;
  Fd stop_;
  std::string secret_;
  std::list<Client> clients_;
  std::unordered_set<std::string> keys_;
  std::string log_;
  std::thread thread_;
};

}  // namespace closeranks::internal
