#include <gtest/gtest.h>

#include "base/text.hpp"
#include "platform/network/interfaces.hpp"

namespace closeranks::internal {
namespace {

using Addresses = std::vector<IpAddress>;

IpAddress ip(const std::string& text) { return IpAddress::parse(text).value(); }

Interface on(const char* name, const std::string& address, bool to_rendezvous = false) {
  const char* mask = ip(address).v4() ? "255.255.255.0" : "ffff:ffff:ffff:ffff::";
  return {name, ip(address), ip(mask), to_rendezvous};
}

std::vector<Interface> host() {
  return {on("lo", "127.0.0.1"), on("docker0", "198.51.100.1"), on("eth0", "192.0.2.7"),
          on("eth0", "2001:db8::7"), on("eth0", "fe80::7%102")};
}

Addresses offered(const std::vector<Interface>& own, const std::string& choice = "") {
  Addresses addresses;
  for (const auto& offer : addresses_to_offer(own, {choice})) addresses.push_back(offer.address);
  return addresses;
}

TEST(Addresses, AllButLoopbackAreOfferedUnlessSomeAreChosen) {
  EXPECT_EQ(offered(host()), (Addresses{ip("198.51.100.1"), ip("192.0.2.7"), ip("2001:db8::7")}));
  EXPECT_EQ(offered(host(), "ib0, eth0"), (Addresses{ip("192.0.2.7"), ip("2001:db8::7")}));
  EXPECT_EQ(offered(host(), "2001:db8::7 eth0"), (Addresses{ip("2001:db8::7"), ip("192.0.2.7")}));
  EXPECT_EQ(offered(host(), "fe80::7"), Addresses{ip("fe80::7%102")});
  for (const char* choice :
       {"ib0", "ib0,203.0.113.1", "0.0.0.0", "::", "224.0.0.1", "fe80::8", ","})
    EXPECT_THROW(offered(host(), choice), std::invalid_argument) << choice;
}

TEST(Addresses, AnotherMachinesIsOfferedUnlessTheListHasOneOfOurs) {
  EXPECT_EQ(offered(host(), "203.0.113.1"), Addresses{ip("203.0.113.1")});
  EXPECT_EQ(offered(host(), "203.0.113.1,docker0"),
            (Addresses{ip("203.0.113.1"), ip("198.51.100.1")}));
  EXPECT_EQ(offered(host(), "192.0.2.6,192.0.2.7"), Addresses{ip("192.0.2.7")});
  // The machine that forwards the address dials its own container there.
  EXPECT_EQ(addresses_to_try({on("eth0", "203.0.113.1")}, {},
                             addresses_to_offer(host(), {"203.0.113.1"})),
            Addresses{ip("203.0.113.1")});
}

TEST(Addresses, ThoseOnOurSubnetsAreTriedFirstAndOurOwnNever) {
  const auto theirs = addresses_to_offer({on("a", "198.51.100.1"), on("b", "203.0.113.9"),
                                          on("c", "2001:db8::9"), on("c", "192.0.2.9")},
                                         {});
  EXPECT_EQ(addresses_to_try(host(), {}, theirs),
            (Addresses{ip("2001:db8::9"), ip("192.0.2.9"), ip("203.0.113.9")}));
}

TEST(Addresses, TheNetworkOfTheRendezvousComesFirstWhicheverSideKnowsIt) {
  const auto two_networks = [](int number, const char* fast_subnet, bool knows) {
    return std::vector{on("eno1", concat("192.0.2.", number)),
                       on("ib0", concat(fast_subnet, number), knows)};
  };
  const auto first = [](const auto& own, const Addresses& rendezvous, const auto& other) {
    return addresses_to_try(own, rendezvous, addresses_to_offer(other, {})).at(0);
  };
  EXPECT_EQ(first(two_networks(1, "10.0.0.", false), {}, two_networks(2, "10.0.1.", true)),
            ip("10.0.1.2"));
  EXPECT_EQ(first(two_networks(2, "10.0.1.", true), Addresses{ip("10.0.0.1")},
                  two_networks(1, "10.0.0.", false)),
            ip("10.0.0.1"));
  EXPECT_EQ(first(two_networks(2, "10.0.0.", true), {}, two_networks(1, "10.0.0.", false)),
            ip("10.0.0.1"));
  // The setting outranks the rendezvous.
  EXPECT_EQ(addresses_to_try(two_networks(2, "10.0.0.", true), {ip("10.0.0.1")},
                             addresses_to_offer(two_networks(1, "10.0.0.", true), {"eno1,ib0"})),
            (Addresses{ip("192.0.2.1"), ip("10.0.0.1")}));
}

TEST(Addresses, ALinkLocalOneIsTriedInTheDiallersScopes) {
  const auto theirs = addresses_to_offer({on("eth9", "fe80::9%109")}, {});
  std::vector<Interface> own = host();
  own.push_back(on("ib0", "fe80::8%103", true));
  EXPECT_EQ(addresses_to_try(own, {}, theirs), (Addresses{ip("fe80::9%103"), ip("fe80::9%102")}));
  EXPECT_EQ(ip("fe80::1%lo").text(80), "[fe80::1%lo]:80");
  for (const char* text : {"fe80::1%", "fe80::1%nothing0", "2001:db8::1%lo", "10.0.0.1%lo"})
    EXPECT_FALSE(IpAddress::parse(text)) << text;
}

}  // namespace
}  // namespace closeranks::internal
