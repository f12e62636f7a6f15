{{ config(materialized='table') }}

select skies.sky, count(*) as rides
from {{ source('docks', 'rides') }} as rides
join {{ source('weather', 'skies') }} as skies on skies.day = rides.day
group by skies.sky
