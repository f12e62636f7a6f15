select id from {{ ref('cups') }}
