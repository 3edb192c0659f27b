#!/usr/bin/env bash
# On a host that has a device, runs the tests that are built with the feature `verbs`.
#
#   linked.sh VERBS_BINARY UNIT_TEST_BINARY
set -euo pipefail

verbs=$1 unit_tests=$2
export RUST_TEST_THREADS=1

# The first three read counts that the kernel keeps for the whole device. The last would starve other jobs.
alone=(
  flow_control::many_senders_never_find_a_stopped_receiver_without_a_buffer
  transfers::the_devices_own_counters_show_the_writes
  five_failures::fifth_nothing_stays_pinned_after_an_exit_or_a_kill
  five_failures::third_32_ranks_of_an_ordinary_user_start_with_little_pinned
)

on_two_devices=(
  ports::a_long_transfer_uses_both_ports_and_keeps_its_place_in_order
  ports::peers_are_spread_over_the_ports_and_their_atomics_come_to_one
)

"$verbs" --exact "${alone[@]}"
"$verbs" --exact "${alone[@]/#/--skip=}" "${on_two_devices[@]/#/--skip=}"
"$unit_tests" transport::verbs::sys:: transport::verbs::connection:: transport::verbs::link_set::

# Only the guest of tools/with-rxe has this network device. It gets a second adapter last, since that changes every job.
if [[ -e /sys/class/net/fabric0 ]]; then
  ip link add fabric1 type dummy
  ip address add 198.51.100.1/24 dev fabric1
  ip link set fabric1 mtu 9000 up
  rdma link add rxe1 type rxe netdev fabric1
fi
"$verbs" --exact "${on_two_devices[@]}"
