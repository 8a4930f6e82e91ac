#include <gtest/gtest.h>

#include "platform/interfaces.hpp"

namespace closeranks::internal {
namespace {

IpAddress ip(const std::string& text) { return IpAddress::parse(text).value(); }

const std::vector<Interface>& host() {
  static const std::vector<Interface> interfaces{
      {"lo", ip("127.0.0.1"), ip("255.0.0.0")},
      {"docker0", ip("198.51.100.1"), ip("255.255.255.0")},
      {"eth0", ip("192.0.2.7"), ip("255.255.255.0")},
      {"eth0", ip("2001:db8::7"), ip("ffff:ffff:ffff:ffff::")},
  };
  return interfaces;
}

TEST(Addresses, AllButLoopbackAreOfferedUnlessSomeAreChosen) {
  EXPECT_EQ(addresses_to_offer(host(), ""),
            (std::vector{ip("198.51.100.1"), ip("192.0.2.7"), ip("2001:db8::7")}));
  EXPECT_EQ(addresses_to_offer(host(), "ib0, eth0"),
            (std::vector{ip("192.0.2.7"), ip("2001:db8::7")}));
  EXPECT_EQ(addresses_to_offer(host(), "2001:db8::7"), std::vector{ip("2001:db8::7")});
  EXPECT_THROW(addresses_to_offer(host(), "ib0"), std::invalid_argument);
}

TEST(Addresses, ThoseOnOurSubnetsAreTriedFirstAndOurOwnNever) {
  const std::vector offered{ip("198.51.100.1"), ip("203.0.113.9"), ip("2001:db8::9"),
                            ip("192.0.2.9")};
  EXPECT_EQ(addresses_to_try(host(), offered),
            (std::vector{ip("2001:db8::9"), ip("192.0.2.9"), ip("203.0.113.9")}));
}

}  // namespace
}  // namespace closeranks::internal
