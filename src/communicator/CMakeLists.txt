target_sources(closeranks PRIVATE
  activity.cpp bulletin.cpp card.cpp liaison.cpp collective_queue.cpp communicator.cpp engine.cpp forming.cpp health.cpp
  joining_job.cpp post_office.cpp progress_thread.cpp)
