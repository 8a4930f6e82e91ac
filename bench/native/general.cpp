// Linked with closeranks.cpp, makes two ranks take the algorithms that serve any number.

#include "collectives/tuning.hpp"

namespace {

[[gnu::constructor]] void choose_general_algorithms() {
  closeranks::internal::tuning::pairs_trade_slots = false;
}

}  // namespace
