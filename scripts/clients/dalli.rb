# Usage: ruby dalli.rb HOST:PORT
require 'dalli'

def expect(expected, got)
  raise "expected #{expected.inspect}, got #{got.inspect}" unless got == expected
end

cache = Dalli::Client.new(ARGV.fetch(0), socket_timeout: 60)
items = (1..200).to_h { |number| ["key with spaces #{number}", { number: number }] }
cache.multi { items.each { |key, value| cache.set(key, value) } }
expect items, cache.get_multi(*items.keys, 'absent')
cache.multi { items.each_key { |key| cache.delete(key) } }
expect({}, cache.get_multi(*items.keys))

token = cache.set('page', 'first')
expect ['first', token], cache.get_cas('page')
cache.cas('page') { |value| "#{value}, second" }
expect false, cache.set_cas('page', 'late', token)
expect false, cache.delete_cas('page', token)
expect 'first, second', cache.gat('page', 300)

expect 10, cache.incr('counter', 1, 300, 10)
expect 15, cache.incr('counter', 5)
expect 'computed', cache.fetch('lazy') { 'computed' }
expect 'computed', cache.fetch('lazy') { 'again' }
expect ['1.6.45'], cache.version.values
expect '3', cache.stats.values.first['curr_items']
puts 'ok'
