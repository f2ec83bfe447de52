<?php
// Usage: php session.php HOST:PORT VISITS
// Counts visits in a session that other processes share, and prints the count after the last one.
[, $address, $visits] = $argv;
ini_set('session.save_handler', 'memcached');
ini_set('session.save_path', $address);
ini_set('session.use_cookies', '0');
ini_set('memcached.sess_locking', '1');
ini_set('memcached.sess_lock_wait_min', '2');
ini_set('memcached.sess_lock_wait_max', '10');
ini_set('memcached.sess_lock_retries', '5000');

for ($visit = 0; $visit < $visits; $visit++) {
    session_id('shared');
    session_start() or exit(1);
    $count = ($_SESSION['count'] ?? 0) + 1;
    usleep(1000); // Without the lock, another process would now read the same count.
    $_SESSION['count'] = $count;
    session_write_close() or exit(1);
}
echo $count;
