target_sources(closeranks PRIVATE
  cgroup.cpp cpus.cpp identity.cpp interfaces.cpp launcher_link.cpp launchers.cpp sizing.cpp)
