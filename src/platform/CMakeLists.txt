target_sources(closeranks PRIVATE
  cgroup.cpp cpus.cpp identity.cpp interfaces.cpp launcher_link.cpp launchers.cpp sizing.cpp
  accelerators/bootstrap.cpp accelerators/discovery.cpp accelerators/runtimes.cpp
  accelerators/tpu_slice.cpp)
