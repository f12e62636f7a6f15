{{ config(unique_key="day") }}
select day, sum(cups) as cups from {{ source('raw', 'pours') }}
where day::text = '{{ env_var("RIVERS_PARTITION_KEY", "") }}'
group by day
