#include "collectives/task.hpp"

namespace closeranks::internal {
namespace {

// A frame follows one word that points to its FrameCache, or is null if the frame is on the heap.
using FrameWord = std::max_align_t;

std::size_t frame_words(std::size_t bytes) { return bytes / sizeof(FrameWord) + 2; }

void* frame_in(FrameWord* words, FrameCache* cache) {
  *reinterpret_cast<FrameCache**>(words) = cache;
  return words + 1;
}

}  // namespace

void* Task::promise_type::operator new(std::size_t bytes, FrameCache& cache) {
  if (cache.frame_in_use) return operator new(bytes);
  if (cache.frame.size() < frame_words(bytes)) cache.frame.resize(frame_words(bytes));
  cache.frame_in_use = true;
  return frame_in(cache.frame.data(), &cache);
}

void* Task::promise_type::operator new(std::size_t bytes) {
  return frame_in(new FrameWord[frame_words(bytes)], nullptr);
}

void Task::promise_type::operator delete(void* frame) {
  FrameWord* words = static_cast<FrameWord*>(frame) - 1;
  if (FrameCache* cache = *reinterpret_cast<FrameCache**>(words)) {
    cache->frame_in_use = false;
  } else {
    delete[] words;
  }
}

}  // namespace closeranks::internal
