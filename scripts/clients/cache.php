<?php
// Usage: php -d zend.assertions=1 cache.php HOST PORT text|binary
[, $host, $port, $protocol] = $argv;
ini_get('zend.assertions') === '1' or exit('assertions are off');

$cache = new Memcached();
$cache->setOption(Memcached::OPT_BINARY_PROTOCOL, $protocol === 'binary');
$cache->setOption(Memcached::OPT_TCP_NODELAY, true);
$cache->setOption(Memcached::OPT_COMPRESSION, false);
$cache->addServer($host, (int) $port);

$items = [];
foreach (range(1, 200) as $number) {
    $items["key:$number"] = ['number' => $number];
}
assert($cache->setMulti($items));
assert($cache->getMulti([...array_keys($items), 'absent']) == $items);

// PHP keeps the type in the flags, which increment must preserve.
assert($cache->set('counter', 41) && $cache->increment('counter') === 42 && $cache->get('counter') === 42);

$token = $cache->get('counter', null, Memcached::GET_EXTENDED)['cas'];
assert($cache->cas($token, 'counter', 'first') && !$cache->cas($token, 'counter', 'second'));
assert(!$cache->set('large', str_repeat('x', 2 << 20)) && $cache->getResultCode() === Memcached::RES_E2BIG);
assert($cache->getVersion() === ["$host:$port" => '1.6.45']);
assert($cache->getStats()["$host:$port"]['curr_items'] === 201);
echo 'ok';
