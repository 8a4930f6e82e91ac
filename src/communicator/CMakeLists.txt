target_sources(closeranks PRIVATE
  activity.cpp bulletin.cpp card.cpp collective_queue.cpp collective_verdicts.cpp
  communicator.cpp elastic_table.cpp
  engine.cpp envoy.cpp family.cpp forming.cpp growing.cpp health.cpp invitation.cpp joining.cpp
  liaison.cpp locating.cpp newcomer.cpp post_office.cpp progress_thread.cpp roster.cpp seat.cpp
  services.cpp shrinking.cpp table_groups.cpp tag_matcher.cpp)
add_subdirectory(diagnostics)
